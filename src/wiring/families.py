"""Finding other people's families through their entry points."""

import importlib.metadata
from collections.abc import Callable
from functools import partial

from ..domain.errors import HexinferError, one_line
from ..models import Family
from .discovery import entry_points

FAMILY_GROUP = "hexinfer.families"


def installed_families() -> dict[str, Callable[[], Family]]:
    """By `model_type`. Each is imported only for a model of its type."""
    return {point.name: partial(_load, point) for point in reversed(entry_points(FAMILY_GROUP))}


def _load(point: importlib.metadata.EntryPoint) -> Family:
    what = f"The family {point.name}, installed as {point.value},"
    try:
        found = point.load()
    except Exception as error:
        raise HexinferError(f"{what} fails to import with {one_line(error)}.") from error
    if not isinstance(found, Family):
        raise HexinferError(f"{what} is no Family. Decorate it with hexinfer.models.family.")
    return found
