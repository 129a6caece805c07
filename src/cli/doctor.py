"""The `doctor` command."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs
import typer

from ..domain import DeviceFacts, HexinferError, UnavailableError
from ..domain.errors import one_line
from ..domain.platform.profile_format import read_profile, write_profile
from ..domain.units import format_bytes
from ..wiring.discovery import Plugin, installed_plugins
from ..wiring.selection import probe
from .options import JsonFlag

EXAMINE_SECONDS = 120
_PASSED = "passed"


@attrs.frozen
class _Finding:
    name: str
    problem: str | None = None
    device: DeviceFacts | None = None
    self_check: str | None = None
    notes: tuple[str, ...] = ()
    priority: int | None = None
    """Where `--device auto` would stop at it, to use it or to refuse a wrong setting."""


def doctor(as_json: JsonFlag = False) -> None:
    """List the adapters, why any cannot run, and a quick check of each one's kernels."""
    with contextlib.redirect_stdout(sys.stderr):
        findings = [
            _examine(plugin) if plugin.trusted else _examine_apart(plugin)
            for plugin in installed_plugins()
        ]
    ranked = [finding for finding in findings if finding.priority is not None]
    ranked.sort(key=lambda finding: -(finding.priority or 0))
    if as_json:
        best = next((write_profile(f.name, f.device) for f in ranked if f.device), {})
        print(json.dumps(best | {"adapters": [attrs.asdict(f) for f in findings]}, indent=2))
    else:
        width = max((len(finding.name) for finding in findings), default=0)
        for finding in findings:
            print(f"{finding.name:{width}}  {_describe(finding)}")
        print(f"\n--device auto {_verdict(ranked)}")
    if not ranked or ranked[0].self_check != _PASSED:
        raise typer.Exit(1)


def _examine(plugin: Plugin) -> _Finding:
    adapter = plugin.load()
    if isinstance(adapter, str):
        return _Finding(plugin.name, adapter)
    priority = adapter.platform.priority if plugin.automatic else None
    try:
        device = probe(adapter, trusted=plugin.trusted)
    except HexinferError as wrong_setting:
        return _Finding(plugin.name, str(wrong_setting), priority=priority)
    if isinstance(device, UnavailableError):
        return _Finding(plugin.name, str(device))
    from ..self_check import check_kernels

    try:
        result, notes = _PASSED, tuple(check_kernels(adapter))
    except Exception as error:
        result, notes = f"FAILED with {one_line(error)}", ()
    return _Finding(plugin.name, None, device, result, notes, priority)


def _examine_apart(plugin: Plugin) -> _Finding:
    """In a process of its own, so that a crash or a hang is just another finding."""
    code = f"import sys; from {__name__} import report; report(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder:
        path, status = Path(folder, "finding.json"), 0
        try:
            # -P: as in this process, the working directory is not on the path.
            status = subprocess.run(
                [sys.executable, "-P", "-c", code, plugin.name, path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=EXAMINE_SECONDS,
            ).returncode
            found = json.loads(path.read_bytes())
            if found["device"] is not None:
                profile = found | {"version": 1, "adapter": plugin.name}
                found["device"] = read_profile(profile, "its probe").device
        except subprocess.TimeoutExpired:
            return _Finding(plugin.name, f"it gave no answer in {EXAMINE_SECONDS} s")
        except HexinferError as error:
            return _Finding(plugin.name, str(error))
        except (OSError, ValueError):
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            return _Finding(plugin.name, f"it ended the process with {how}")
    return _Finding(**found)


def report(name: str, path: str) -> None:
    """The other side of `_examine_apart`."""
    finding = _examine(next(plugin for plugin in installed_plugins() if plugin.name == name))
    Path(path).write_text(json.dumps(attrs.asdict(finding)))
    os._exit(0)  # the plugin may have left threads that never end


def _describe(finding: _Finding) -> str:
    if finding.device is None:
        return f"cannot run: {finding.problem}"
    device = finding.device
    capability = device.cuda_capability and "capability {}.{}".format(*device.cuda_capability)
    facts = (device.name, device.isa, capability, format_bytes(device.total_memory))
    summary = f"{', '.join(filter(None, facts))}; self-check {finding.self_check}"
    missing = (f"{backend} lacks {what}" for backend, what in device.missing_backends.items())
    return ". ".join((summary, *missing, *finding.notes))


def _verdict(ranked: list[_Finding]) -> str:
    if not ranked:
        return "finds nothing that runs."
    first = ranked[0]
    return f"takes {first.name}." if first.device else f"is refused: {first.problem}"
