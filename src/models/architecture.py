"""One checkpoint's model: a family's `forward`, traced on its config, and all that follows."""

from collections.abc import Callable, Mapping

import attrs

from ..domain.checks import known_names
from ..domain.dtypes import MODEL_DTYPES, DType
from ..domain.json_fields import Fields
from ..domain.model.quantization.compressed_tensors import declares_fp8_cache
from ..domain.model.quantization.config import read_quantization
from ..domain.model.vision import Bidirectional
from .config import Config
from .graph.builder import Scope, Value
from .graph.describe import describe
from .graph.graph import trace
from .vision.vision import Vision

Forward = Callable[[Scope, Config], Value]
"""From the scope of `model.` to the logits. It computes nothing, and imports no torch."""


class Architecture:
    """`spec` is what the plan reads, and `graph` what the engine loads and binds."""

    vision: Vision | None = None
    vision_reader: tuple[type[Vision], Config] | None = None
    """For a model that can take images: its kind of encoder, and the config that this reads."""

    def __init__(
        self,
        config: Fields,
        forward: Forward,
        defaults: Mapping[str, object] | None = None,
        *,
        per_layer_config: bool = False,
    ) -> None:
        settings = Config(config, defaults)
        refuse_other_models(settings, per_layer_config=per_layer_config)
        self.graph = trace(lambda model: forward(model, settings))
        quantization = quantization_section(config)
        # MiniMax-M2 names none, and float32 would double its cache for nothing.
        unnamed = DType.BFLOAT16 if quantization else DType.FLOAT32
        schemes = read_quantization(quantization).with_renames(self.graph.renames)
        # LFM2's own name for it overrules the usual one.
        tied = settings.flag("tie_embedding", settings.flag("tie_word_embeddings", False))
        self.spec = describe(
            self.graph,
            architecture=architecture_name(config),
            dtype=named_dtype(config, unnamed),
            tied_embeddings=tied,
            quantization=schemes,
            fp8_cache=declares_fp8_cache(quantization),
        )

    def add_vision(self, processor: Fields, changes: Mapping[str, object]) -> None:
        """`processor` has its image processor's settings, and `changes` the user's."""
        assert self.vision_reader
        kind, config = self.vision_reader
        known_names("setting in mm_processor_kwargs", changes, kind.processor_defaults)
        source = processor.source + " with mm_processor_kwargs" * bool(changes)
        self.vision = vision = kind(config, Fields({**processor, **changes}, source))
        self.spec = attrs.evolve(
            self.spec,
            vision=vision.spec,
            ops=self.spec.ops.union(*(node.ops for graph in vision.graphs for node in graph.nodes)),
            prefix_lm=vision.bidirectional is not Bidirectional.NONE,
        )


ArchitectureReader = Callable[[Fields], Architecture]
"""Reads a `config.json`. A `Family` is one."""


def architecture_name(config: Fields) -> str:
    return (config.texts("architectures") or (config.text("model_type"),))[0]


def named_dtype(config: Fields, unnamed: DType) -> DType:
    key = "dtype" if config.has("dtype") else "torch_dtype"
    return DType(config.choice(key, MODEL_DTYPES, unnamed))


def quantization_section(config: Fields) -> Fields:
    return config.section("quantization_config") or config.section("compression_config")


def refuse_other_models(config: Fields, *, per_layer_config: bool = False) -> None:
    """With these settings, transformers makes any family something else than a causal decoder."""
    if not config.get("is_causal", True):
        raise config.refusal("is_causal", "must be true or left out: only causal models run")
    if config.raw("per_layer_config") and not per_layer_config:
        raise config.refusal("per_layer_config", "must be left out: it is not supported")
