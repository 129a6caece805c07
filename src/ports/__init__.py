"""The interfaces between the core and its adapters. Importing them needs no torch."""

from .adapter import PORTS_VERSION, Adapter, Kernels, KernelSettings, Runtime, hookimpl
from .device import Device, GraphMeter, HostArray, Mirror
from .files import (
    Checkpoint,
    Message,
    ModelSource,
    OpenTokenizer,
    PairTokenizer,
    Progress,
    Tokenizer,
)
from .grammar import GrammarCompiler, Matcher
from .ops.activate import ACTIVATE, ActivateOp, Activation
from .ops.attention import AttentionBackend, AttentionBatch, LayerCache, SinkAttentionBackend
from .ops.checks import (
    check_attend,
    check_declared,
    check_embed,
    check_linear,
    check_sample,
    check_store,
    check_weights,
)
from .ops.experts import CLAMPED_EXPERTS, GELU_EXPERTS, Expert, ExpertsOp, Router
from .ops.gelu_product import GELU_PRODUCT, GeluProductOp, check_gelu_product
from .ops.groups import Groups
from .ops.int8_sums import Int8SumsOp
from .ops.latent import LatentBackend, LayerNorm, SparseLatentBackend
from .ops.layer_norm import LAYER_NORM, LayerNormOp
from .ops.linear import (
    GEGLU,
    EmbedOp,
    GatedLinearOp,
    InputQuantization,
    LinearOp,
    Norm,
    PackedWeight,
    Weight,
)
from .ops.name import OpName
from .ops.quantize import QUANTIZE, QuantizeOp
from .ops.rms_norm import RMS_NORM, RMSNormOp, check_rms_norm
from .ops.rope import ROPE, RopeOp
from .ops.sample import NO_TOKEN, SampleOp, SampleResults, SampleSettings
from .ops.scale import SCALE, ScaleOp, Scaling, check_scale
from .ops.varlen import MEAN_POOL, VARLEN_ATTENTION, MeanPoolOp, VarlenAttentionOp
from .program import Command, Program, StepShape
from .tensors import allocate_planes

__all__ = [
    "ACTIVATE",
    "CLAMPED_EXPERTS",
    "GEGLU",
    "GELU_EXPERTS",
    "GELU_PRODUCT",
    "LAYER_NORM",
    "MEAN_POOL",
    "NO_TOKEN",
    "PORTS_VERSION",
    "QUANTIZE",
    "RMS_NORM",
    "ROPE",
    "SCALE",
    "VARLEN_ATTENTION",
    "ActivateOp",
    "Activation",
    "Adapter",
    "AttentionBackend",
    "AttentionBatch",
    "Checkpoint",
    "Command",
    "Device",
    "EmbedOp",
    "Expert",
    "ExpertsOp",
    "GatedLinearOp",
    "GeluProductOp",
    "GrammarCompiler",
    "GraphMeter",
    "Groups",
    "HostArray",
    "InputQuantization",
    "Int8SumsOp",
    "KernelSettings",
    "Kernels",
    "LatentBackend",
    "LayerCache",
    "LayerNorm",
    "LayerNormOp",
    "LinearOp",
    "Matcher",
    "MeanPoolOp",
    "Message",
    "Mirror",
    "ModelSource",
    "Norm",
    "OpName",
    "OpenTokenizer",
    "PackedWeight",
    "PairTokenizer",
    "Program",
    "Progress",
    "QuantizeOp",
    "RMSNormOp",
    "RopeOp",
    "Router",
    "Runtime",
    "SampleOp",
    "SampleResults",
    "SampleSettings",
    "ScaleOp",
    "Scaling",
    "SinkAttentionBackend",
    "SparseLatentBackend",
    "StepShape",
    "Tokenizer",
    "VarlenAttentionOp",
    "Weight",
    "allocate_planes",
    "check_attend",
    "check_declared",
    "check_embed",
    "check_gelu_product",
    "check_linear",
    "check_rms_norm",
    "check_sample",
    "check_scale",
    "check_store",
    "check_weights",
    "hookimpl",
]
