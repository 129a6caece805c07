"""Finding the family that a config names."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping

from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from ..domain.model.nearest import nearest_family
from . import families
from .architecture import Architecture, ArchitectureReader
from .family import Family

_GENERATES = ("ForCausalLM", "ForConditionalGeneration")


def built_in_families() -> dict[str, Family]:
    """By `model_type`."""
    modules = (
        importlib.import_module(f".{found.name}", families.__name__)
        for found in pkgutil.iter_modules(families.__path__)
    )
    found = (each for module in modules for each in vars(module).values())
    return dict(
        sorted({each.model_type: each for each in found if isinstance(each, Family)}.items())
    )


def read_architecture(
    config: Fields,
    given: Mapping[str, ArchitectureReader],
    installed: Mapping[str, Callable[[], Family]],
) -> Architecture:
    """`given` is keyed by class name, and wins. Else `model_type` decides, as in transformers."""
    names = config.texts("architectures")
    reader = next((given[name] for name in names if name in given), None)
    if reader is None and (model_type := config.text("model_type", "")) in given:
        raise HexinferError(
            f"`architectures` is keyed by class name, and {model_type} is a model_type. Use a name "
            f"from the architectures of {config.source}: {', '.join(names) or 'add one'}."
        )
    model = (reader or _family(config, installed))(config)
    if not isinstance(model, Architecture):
        raise HexinferError(
            f"The reader of {', '.join(names)} returned a {type(model).__name__}, and not an "
            "Architecture. Write its `forward`, and decorate that with hexinfer.models.family."
        )
    return model


def _family(config: Fields, installed: Mapping[str, Callable[[], Family]]) -> Family:
    names, built_in = config.texts("architectures"), built_in_families()
    by_class = [each.model_type for each in built_in.values() if each.class_name in names]
    model_type = config.text("model_type", by_class[0] if by_class else "unnamed")
    if model_type not in built_in and model_type not in installed:
        cure = (
            f' If it computes just what {by_class[0]} does, set it to "{by_class[0]}".'
            if by_class
            else " " + nearest_family(model_type, config, [*built_in, *installed])
        )
        raise HexinferError(
            f"{config.source}: the model_type {model_type}"
            + (f", of {', '.join(names)}," if names else "")
            + f" is not supported. These are: {', '.join([*built_in, *installed])}.{cure}"
        )
    found = built_in.get(model_type) or installed[model_type]()
    if names and not any(name.endswith((*_GENERATES, found.class_name)) for name in names):
        raise HexinferError(
            f"{config.source}: architectures has {', '.join(names)}, which does not generate text. "
            f"Use a checkpoint of {found.class_name}."
        )
    return found
