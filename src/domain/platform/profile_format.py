"""A profile as JSON. `hexinfer doctor --json` writes it, and `plan --profile` reads it."""

import attrs

from ..errors import HexinferError
from ..json_fields import Fields
from .declaration import DeviceFacts, Profile

_VERSION = 1


def write_profile(adapter: str, device: DeviceFacts) -> dict[str, object]:
    return {"version": _VERSION, "adapter": adapter, "device": attrs.asdict(device)}


def read_profile(document: object, name: str) -> Profile:
    fields = Fields(document, name)
    if fields.count("version") > _VERSION:
        raise HexinferError(f"{name} was written by a newer hexinfer. Upgrade to read it.")
    device = fields.section("device")
    capability = device.counts("cuda_capability")
    if len(capability) not in (0, 2):
        raise HexinferError(f"{name}: cuda_capability must be a pair such as [8, 9].")
    missing = device.section("missing_backends")
    facts = DeviceFacts(
        name=device.text("name"),
        total_memory=device.count("total_memory"),
        free_memory=device.count("free_memory", low=0) if device.has("free_memory") else None,
        free_memory_error=device.text("free_memory_error", "") or None,
        memory_bandwidth=device.count("memory_bandwidth", 0, low=0) or None,
        cuda_capability=(capability[0], capability[1]) if capability else None,
        measures_graph_memory=device.flag("measures_graph_memory", False),
        isa=device.text("isa", "") or None,
        cores=device.count("cores", 1),
        missing_backends={backend: missing.text(backend) for backend in missing},
    )
    return Profile(name=name, adapter=fields.text("adapter"), device=facts)
