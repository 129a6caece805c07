"""The `doctor` command."""

import contextlib
import json
import sys

import attrs
import typer

from ..adapters.discovery import Plugin, installed_plugins, one_line
from ..adapters.selection import probe, select_device
from ..domain import DeviceFacts, UnavailableError
from ..domain.profile_format import write_profile
from ..domain.units import format_bytes
from .options import JsonFlag


@attrs.frozen
class _Finding:
    name: str
    problem: str | None = None
    device: DeviceFacts | None = None
    self_check: str | None = None


def doctor(as_json: JsonFlag = False) -> None:
    """List the adapters, why any cannot run, and a quick check of each one's kernels."""
    # Whatever a plugin prints must not end up in a profile.
    with contextlib.redirect_stdout(sys.stderr):
        plugins = installed_plugins()
        findings = [_examine(plugin) for plugin in plugins]
        usable = {finding.name for finding in findings if finding.device}
        chosen = select_device([plugin for plugin in plugins if plugin.name in usable], "auto")
    if as_json:
        report = write_profile(chosen.decision.value, chosen.device)
        print(json.dumps(report | {"adapters": [attrs.asdict(f) for f in findings]}, indent=2))
    else:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            print(f"{finding.name:{width}}  {_describe(finding)}")
        print(f"\n--device auto takes {chosen.decision.value}.")
    if next(f for f in findings if f.name == chosen.decision.value).self_check != "passed":
        raise typer.Exit(1)


def _examine(plugin: Plugin) -> _Finding:
    adapter = plugin.load()
    if isinstance(adapter, str):
        return _Finding(plugin.name, adapter)
    device = probe(adapter)
    if isinstance(device, UnavailableError):
        return _Finding(plugin.name, str(device))
    from ..self_check import check_kernels

    try:
        check_kernels(adapter)
    except Exception as error:
        return _Finding(plugin.name, device=device, self_check=f"FAILED with {one_line(error)}")
    return _Finding(plugin.name, device=device, self_check="passed")


def _describe(finding: _Finding) -> str:
    if finding.device is None:
        return f"cannot run: {finding.problem}"
    device = finding.device
    capability = device.cuda_capability and "capability {}.{}".format(*device.cuda_capability)
    facts = (device.name, device.isa, capability, format_bytes(device.total_memory))
    return f"{', '.join(filter(None, facts))}; self-check {finding.self_check}"
