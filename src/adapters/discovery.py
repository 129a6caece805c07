"""Finding adapters through their entry points. A bad plugin spoils nothing but itself."""

import importlib.metadata
import threading
from collections.abc import Callable

import attrs
import pluggy

from ..domain.platform import Platform
from ..ports import PORTS_VERSION, Adapter
from ..ports.adapter import AdapterHooks

NAMED_GROUP = "hexinfer.adapters"
"""Imported only when chosen by name, or by `hexinfer doctor`."""
AUTO_GROUP = "hexinfer.auto_adapters"
"""Candidates for `device="auto"` as well, and so imported at every start."""
IMPORT_SECONDS = 2.0


@attrs.frozen
class Plugin:
    """An adapter that has not been imported yet."""

    name: str
    automatic: bool
    _load: Callable[[], object]

    @classmethod
    def of(cls, adapter: Adapter) -> "Plugin":
        return cls(adapter.platform.name, True, lambda: adapter)

    def load(self, *, patient: bool = False) -> Adapter | str:
        """The adapter, or one line on why there is none. Only `patient` outwaits a slow import."""
        outcome: list[Adapter | str] = []
        if patient:
            return self._checked()
        worker = threading.Thread(target=lambda: outcome.append(self._checked()), daemon=True)
        worker.start()
        worker.join(IMPORT_SECONDS)
        slow = f"importing it takes over {IMPORT_SECONDS:g} s; choose it by name to wait for it"
        return outcome[0] if outcome else slow

    def _checked(self) -> Adapter | str:
        try:
            adapter = self._load()
            version = getattr(adapter, "ports_version", None)
            if version != PORTS_VERSION:
                return (
                    f"it was made for version {version} of the ports, and this hexinfer has "
                    f"version {PORTS_VERSION}; install a release of it that matches"
                )
            if not isinstance(adapter, Adapter) or not isinstance(adapter.platform, Platform):
                return "it lacks platform, probe or open; see hexinfer.ports.Adapter"
            return adapter
        except (Exception, SystemExit) as error:
            return f"importing it failed with {one_line(error)}"


def installed_plugins() -> list[Plugin]:
    points = importlib.metadata.entry_points()
    plugins = {
        point.name: Plugin(point.name, group == AUTO_GROUP, _loader(point))
        for group in (NAMED_GROUP, AUTO_GROUP)
        for point in points.select(group=group)
    }
    return sorted(plugins.values(), key=lambda plugin: plugin.name)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _loader(point: importlib.metadata.EntryPoint) -> Callable[[], object]:
    def load() -> object:
        # A manager each, so that a hook that raises is charged to its own plugin.
        manager = pluggy.PluginManager("hexinfer")
        manager.add_hookspecs(AdapterHooks)
        manager.register(point.load(), point.name)
        adapter: object = manager.hook.hexinfer_adapter()
        if adapter is None:
            raise LookupError("it has no @hookimpl named hexinfer_adapter")
        return adapter

    return load
