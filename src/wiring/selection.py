"""Choosing the adapter that a device name or a profile stands for."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..domain.checks import brief, one_of
from ..domain.decision import Decision
from ..domain.errors import HexinferError, UnavailableError, one_line
from ..domain.platform.declaration import DeviceFacts, Profile
from ..domain.platform.profile_format import read_profile
from ..ports import Adapter
from .discovery import Plugin, load_all

_ANY, _ANY_CPU = "auto", "cpu"


class Selection(NamedTuple):
    adapter: Adapter
    device: DeviceFacts
    decision: Decision[str]


def probe(adapter: Adapter, *, trusted: bool = True) -> DeviceFacts | UnavailableError:
    """Raises only a trusted adapter's refusal of a setting, which trying another would hide."""
    try:
        facts: object = adapter.probe()
    except UnavailableError as error:
        return UnavailableError(
            " ".join(str(error).split()), hardware_present=error.hardware_present
        )
    except (Exception, SystemExit) as error:
        if trusted and isinstance(error, HexinferError):
            raise
        return UnavailableError(f"probing failed with {one_line(error)}")
    if isinstance(facts, DeviceFacts) and facts.total_memory > 0:
        return facts
    return UnavailableError(f"probing gave {brief(facts)}, not DeviceFacts with some memory")


def select_device(plugins: Sequence[Plugin], device: str) -> Selection:
    name = one_of("--device", device, (_ANY, _ANY_CPU, *(plugin.name for plugin in plugins)))
    if name not in (_ANY, _ANY_CPU):
        adapter = _load_named(plugins, name)
        facts = probe(adapter)
        if isinstance(facts, UnavailableError):
            raise UnavailableError(f"The {name} adapter cannot run: {facts}. Try --device auto.")
        return Selection(adapter, facts, Decision(name, "as requested"))

    unused: dict[str, str] = {}
    candidates = _loadable([plugin for plugin in plugins if plugin.automatic])
    for plugin, adapter in sorted(candidates, key=lambda pair: -pair[1].platform.priority):
        platform = adapter.platform
        if name == _ANY_CPU and not platform.host_memory:
            continue
        facts = probe(adapter, trusted=plugin.trusted)
        if isinstance(facts, DeviceFacts):
            notes = tuple(
                f"Using {platform.name}, not {other}: {why}." for why, other in unused.items()
            )
            return Selection(
                adapter, facts, Decision(platform.name, "the best that runs here", notes)
            )
        if facts.hardware_present:
            unused.setdefault(str(facts), platform.name)
    raise UnavailableError("No adapter can run here. `hexinfer doctor` says why.")


def select_profile(plugins: Sequence[Plugin], name_or_file: str) -> Selection:
    path = Path(name_or_file).expanduser()
    if os.path.isfile(path):  # noqa: PTH113  (pathlib raises for a name that is too long)
        profile = _profile_from(path)
    else:
        known = _profiles([plugin for plugin in plugins if plugin.trusted])
        if name_or_file.lower() not in known:
            known = _profiles(plugins)
        profile = known[one_of("--profile, if not a file,", name_or_file, known)]
    adapter = _load_named(plugins, profile.adapter)
    return Selection(adapter, profile.device, Decision(profile.adapter, f"from {profile.name}"))


def _profiles(plugins: Sequence[Plugin]) -> dict[str, Profile]:
    return {p.name: p for _, adapter in _loadable(plugins) for p in adapter.platform.profiles}


def _loadable(plugins: Sequence[Plugin]) -> list[tuple[Plugin, Adapter]]:
    pairs = zip(plugins, load_all(plugins), strict=True)
    return [(plugin, adapter) for plugin, adapter in pairs if not isinstance(adapter, str)]


def _load_named(plugins: Sequence[Plugin], name: str) -> Adapter:
    found = (plugin.load(patient=True) for plugin in plugins if plugin.name == name)
    adapter = next(found, "it is not installed")
    if isinstance(adapter, str):
        raise UnavailableError(f"The {name} adapter cannot be used: {adapter}.")
    return adapter


def _profile_from(path: Path) -> Profile:
    try:
        return read_profile(json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise HexinferError(
            f"{path} is not a profile ({error}). Make one with `hexinfer doctor --json`."
        ) from None
