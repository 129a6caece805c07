"""Finding other people's families through their entry points."""

import importlib.metadata
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ..adapters.io.gguf import Conversion
from ..domain.errors import HexinferError, one_line
from ..models import Family
from .discovery import entry_points

FAMILY_GROUP = "hexinfer.families"
GGUF_GROUP = "hexinfer.gguf"

_T = TypeVar("_T")


def installed_families() -> dict[str, Callable[[], Family]]:
    """By `model_type`. Each is imported only for a model of its type."""
    return _installed(FAMILY_GROUP, Family, "Decorate it with hexinfer.models.family.")


def installed_conversions() -> dict[str, Callable[[], Conversion]]:
    """By a GGUF file's architecture."""
    return _installed(GGUF_GROUP, Conversion, "Make one with hexinfer.adapters.io.gguf.Conversion.")


def _installed(group: str, kind: type[_T], cure: str) -> dict[str, Callable[[], _T]]:
    def load(point: importlib.metadata.EntryPoint) -> _T:
        what = f"The {kind.__name__.lower()} {point.name}, installed as {point.value},"
        try:
            found = point.load()
        except Exception as error:
            raise HexinferError(f"{what} fails to import with {one_line(error)}.") from error
        if not isinstance(found, kind):
            raise HexinferError(f"{what} is no {kind.__name__}. {cure}")
        return found

    return {point.name: partial(load, point) for point in reversed(entry_points(group))}
