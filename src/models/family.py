"""A family: a `forward`, under the names that transformers knows it by."""

from collections.abc import Callable, Mapping
from functools import partial

import attrs

from ..domain.json_fields import Fields
from .architecture import Architecture, ArchitectureReader, Forward, refuse_other_models
from .config import Config
from .vision.vision import Vision

# As published checkpoints name them, and as transformers 5 does.
_TEXT_MODEL = (
    ("language_model.model.", "model."),
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.lm_head", "lm_head"),
    ("lm_head", "lm_head"),
)
_NOT_TEXT = tuple(
    f"{outer}{part}."
    for outer in ("", "model.")
    for part in (
        "vision_tower",
        "visual",
        "vision_model",
        "connector",
        "multi_modal_projector",
        "audio_tower",
        "embed_vision",
        "embed_audio",
    )
)
_OF_THE_WHOLE = (
    "architectures",
    "model_type",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "tie_word_embeddings",
)


@attrs.frozen
class Family:
    model_type: str
    class_name: str
    """As in a config's `architectures`."""
    _read: ArchitectureReader

    def __call__(self, config: Fields) -> Architecture:
        return self._read(config)


def family(
    model_type: str,
    class_name: str,
    defaults: Mapping[str, object] | None = None,
    *,
    per_layer_config: bool = False,
) -> Callable[[Forward], Family]:
    """`defaults` are what transformers assumes for the keys that a config leaves out.

    A config with a `per_layer_config` is refused, unless the forward says here that it reads it.
    """
    return lambda forward: Family(
        model_type,
        class_name,
        partial(
            Architecture, forward=forward, defaults=defaults, per_layer_config=per_layer_config
        ),
    )


def multimodal(
    model_type: str,
    class_name: str,
    *texts: Family,
    overrides: Mapping[str, object] | None = None,
    vision: type[Vision] | None = None,
) -> Family:
    """Runs the language model in `text_config`: one of `texts`, and by default the first."""
    by_type = {text.model_type: text for text in texts}

    def read(config: Fields) -> Architecture:
        refuse_other_models(config)
        text = config.section("text_config")
        whole = {key: config[key] for key in _OF_THE_WHOLE if config.has(key)}
        inner = by_type[text.choice("model_type", by_type, texts[0].model_type)]
        model = inner(Fields({**text, **whole, **(overrides or {})}, text.source))
        model.graph = attrs.evolve(
            model.graph, renames=_TEXT_MODEL, unused=(*model.graph.unused, *_NOT_TEXT)
        )
        quantization = model.spec.quantization.with_renames(_TEXT_MODEL)
        model.spec = attrs.evolve(model.spec, quantization=quantization)
        if vision and config.has("vision_config"):
            sized = Config(config).updated({"hidden_size": model.spec.hidden_size})
            model.vision_reader = (vision, sized)
        return model

    return Family(model_type, class_name, read)
