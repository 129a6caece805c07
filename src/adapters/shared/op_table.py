"""An adapter's part of the table of ops is a package, with a file for each op under its name.

Adding a file therefore both declares an op and implements it. Each has `create(context)`.
"""

import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType


def op_names(package: ModuleType) -> frozenset[str]:
    """It imports none of them, so a declaration needs no torch."""
    return frozenset(module.name for module in pkgutil.iter_modules(package.__path__))


def create_ops(package: ModuleType, context: object, but: Iterable[str] = ()) -> dict[str, object]:
    return {
        name: importlib.import_module(f".{name}", package.__name__).create(context)
        for name in sorted(op_names(package).difference(but))
    }
