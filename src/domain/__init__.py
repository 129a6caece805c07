"""Pure rules and values: no tensors, I/O, environment, clock or logging."""

from .cache.spec import CachePlane, CacheSpec, dense_cache
from .decision import Decision
from .dtypes import DType, KVDType, Layout
from .errors import HexinferError, RequestError, UnavailableError
from .json_fields import Fields
from .model.experts import ClampedGate, ExpertsSpec
from .model.groups import GroupFormat, Offsets, Subscales
from .model.latent import IndexerSpec, LatentSpec, latent_cache
from .model.quantization.schemes import Quantization, rotation_block
from .model.spec import AttentionKind, AttentionSpec, LinearSpec, ModelSpec, Split
from .planning.budget import Budget, Footprint, estimate_graph_pool
from .planning.footprint import StepLimits
from .planning.kv_dtype import choose_kv_dtype, kv_dtype_refusal
from .planning.kv_layout import choose_layout
from .planning.options import EngineOptions
from .planning.plan import Plan
from .planning.planner import make_plan
from .planning.routing import AttentionRequest, route_attention
from .platform.declaration import (
    REFERENCE_BACKEND,
    REFERENCE_MLA,
    REFERENCE_SPARSE_MLA,
    AttentionBackendSpec,
    DeviceFacts,
    LinearBackendSpec,
    Op,
    Platform,
    Profile,
    WeightFormat,
)
from .requests.outputs import CompletionOutput, Logprob, OutputDelta, RequestOutput, ToolCall
from .requests.sampling import SamplingParams
from .requests.structured import StructuredOutputsParams

__all__ = [
    "REFERENCE_BACKEND",
    "REFERENCE_MLA",
    "REFERENCE_SPARSE_MLA",
    "AttentionBackendSpec",
    "AttentionKind",
    "AttentionRequest",
    "AttentionSpec",
    "Budget",
    "CachePlane",
    "CacheSpec",
    "ClampedGate",
    "CompletionOutput",
    "DType",
    "Decision",
    "DeviceFacts",
    "EngineOptions",
    "ExpertsSpec",
    "Fields",
    "Footprint",
    "GroupFormat",
    "HexinferError",
    "IndexerSpec",
    "KVDType",
    "LatentSpec",
    "Layout",
    "LinearBackendSpec",
    "LinearSpec",
    "Logprob",
    "ModelSpec",
    "Offsets",
    "Op",
    "OutputDelta",
    "Plan",
    "Platform",
    "Profile",
    "Quantization",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Split",
    "StepLimits",
    "StructuredOutputsParams",
    "Subscales",
    "ToolCall",
    "UnavailableError",
    "WeightFormat",
    "choose_kv_dtype",
    "choose_layout",
    "dense_cache",
    "estimate_graph_pool",
    "kv_dtype_refusal",
    "latent_cache",
    "make_plan",
    "rotation_block",
    "route_attention",
]
