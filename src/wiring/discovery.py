"""Finding adapters through their entry points. A bad plugin spoils nothing but itself."""

import contextlib
import importlib.metadata
import threading
import time
from collections.abc import Callable, Sequence

import attrs
import pluggy

from ..domain.checks import brief
from ..domain.errors import one_line
from ..domain.platform.declaration import Platform
from ..ports import PORTS_VERSION, Adapter
from ..ports.adapter import AdapterHooks

NAMED_GROUP = "hexinfer.adapters"
"""Imported only when chosen by name, or by `hexinfer doctor`."""
AUTO_GROUP = "hexinfer.auto_adapters"
"""Candidates for `device="auto"` as well, and so imported at every start."""
IMPORT_SECONDS = 1.0
"""How long other people's plugins get to import, all together, unless one is chosen by name."""
_OUR_MODULES = "hexinfer.adapters."


@attrs.frozen
class Plugin:
    """An adapter that has not been imported yet."""

    name: str
    automatic: bool
    _load: Callable[[], object]
    trusted: bool = False
    """It is built in, or the caller handed it over. It is always waited for."""

    @classmethod
    def of(cls, adapter: Adapter) -> "Plugin":
        return cls(adapter.platform.name, True, lambda: adapter, trusted=True)

    def load(self, *, patient: bool = False) -> Adapter | str:
        """The adapter, or one line on why there is none. Only `patient` outwaits a slow import."""
        if not (patient or self.trusted):
            return load_all([self])[0]
        try:
            return _checked(self._load())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return f"importing it failed with {one_line(error)}"


def load_all(plugins: Sequence[Plugin]) -> list[Adapter | str]:
    """What `load` gives for each."""
    slow = f"importing it takes over {IMPORT_SECONDS:g} s; choose it by name to wait for it"
    outcomes = [plugin.load() if plugin.trusted else slow for plugin in plugins]

    def load(place: int) -> None:
        outcomes[place] = plugins[place].load(patient=True)

    workers = [
        threading.Thread(target=load, args=(place,), daemon=True)
        for place, plugin in enumerate(plugins)
        if not plugin.trusted
    ]
    deadline = time.monotonic() + IMPORT_SECONDS
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
    return outcomes.copy()


def entry_points(*groups: str) -> list[importlib.metadata.EntryPoint]:
    """In the order of the path."""
    found = []
    for distribution in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # one package's damaged metadata
            found += [point for point in distribution.entry_points if point.group in groups]
    return found


def installed_plugins() -> list[Plugin]:
    """By name. Of two with one name, ours wins, and else the first on the path."""
    found = [
        Plugin(
            point.name,
            point.group == AUTO_GROUP,
            _loader(point),
            trusted=point.value.startswith(_OUR_MODULES),
        )
        for point in entry_points(NAMED_GROUP, AUTO_GROUP)
    ]
    plugins: dict[str, Plugin] = {}
    for plugin in sorted(found, key=lambda each: (not each.trusted, not each.automatic)):
        plugins.setdefault(plugin.name.lower(), plugin)
    return sorted(plugins.values(), key=lambda plugin: plugin.name)


def _checked(adapter: object) -> Adapter | str:
    version = getattr(adapter, "ports_version", None)
    if version != PORTS_VERSION:
        return (
            f"it was made for version {brief(version)} of the ports, and this hexinfer has "
            f"version {PORTS_VERSION}; install a release of it that matches"
        )
    if not isinstance(adapter, Adapter) or not isinstance(adapter.platform, Platform):
        return "it lacks platform, probe or open; see hexinfer.ports.Adapter"
    platform = adapter.platform
    if not (platform.backends and platform.linear_backends and isinstance(platform.priority, int)):
        return "its Platform needs an attention backend, a linear backend and a whole priority"
    return adapter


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
