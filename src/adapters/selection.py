"""Choosing the adapter that a device name or a profile stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..domain.checks import one_of
from ..domain.decision import Decision
from ..domain.errors import HexinferError, UnavailableError
from ..domain.platform import DeviceFacts, Profile
from ..domain.profile_format import read_profile
from ..ports import Adapter
from .discovery import Plugin, one_line

_ANY, _ANY_CPU = "auto", "cpu"


class Selection(NamedTuple):
    adapter: Adapter
    device: DeviceFacts
    decision: Decision[str]


def probe(adapter: Adapter) -> DeviceFacts | UnavailableError:
    try:
        return adapter.probe()
    except UnavailableError as error:
        return error
    except HexinferError:
        raise  # the user's own setting is wrong, and another adapter would hide that
    except Exception as error:
        return UnavailableError(f"probing failed with {one_line(error)}")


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
    for adapter in sorted(candidates, key=lambda candidate: -candidate.platform.priority):
        platform = adapter.platform
        if name == _ANY_CPU and not platform.host_memory:
            continue
        facts = probe(adapter)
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
    if path.is_file():
        profile = _profile_from(path)
    else:
        known = _profiles([plugin for plugin in plugins if plugin.automatic])
        if name_or_file.lower() not in known:
            known = _profiles(plugins)
        profile = known[one_of("--profile, if not a file,", name_or_file, known)]
    adapter = _load_named(plugins, profile.adapter)
    return Selection(adapter, profile.device, Decision(profile.adapter, f"from {profile.name}"))


def _profiles(plugins: Sequence[Plugin]) -> dict[str, Profile]:
    return {p.name: p for adapter in _loadable(plugins) for p in adapter.platform.profiles}


def _loadable(plugins: Sequence[Plugin]) -> list[Adapter]:
    return [adapter for plugin in plugins if not isinstance(adapter := plugin.load(), str)]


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
