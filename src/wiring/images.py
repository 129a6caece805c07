"""Whether a model takes images, and with which settings."""

import json

from ..domain import EngineOptions, Fields
from ..models import Architecture
from ..ports import ModelSource
from ..ports.images import ImageModelSource


def with_images(model: Architecture, source: ModelSource, options: EngineOptions) -> Architecture:
    """One that comes with no image processor, as a GGUF file alone does, reads only text."""
    wanted = model.vision_reader and options.max_images
    if wanted and (processor := image_processor(source)) is not None:
        model.add_vision(processor, json.loads(options.mm_processor_kwargs or "{}"))
    return model


def image_processor(source: ModelSource) -> Fields | None:
    found = source.image_processor() if isinstance(source, ImageModelSource) else None
    return None if found is None else Fields.of(found, "preprocessor_config.json")
