"""What a prefill and a decode server tell each other before they pair, and when they refuse."""

import hashlib
import json
import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from ..checks import brief, one_of, whole_number
from ..dtypes import Layout
from ..errors import HexinferError
from ..json_fields import Fields
from .plan import Side

WIRE_VERSION = 2
STATE_WIRE_VERSION = 3
"""Adds recurrent state. Only a model that has some speaks it, so other pairs upgrade in turn."""
DEFAULT_KV_PORT = 14579

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]{1,253}))(?::([0-9]{1,5}))?", re.ASCII)
_ID = re.compile(r"[0-9a-f]{32}")
# By the start of a fact's name: what differs, and the cure. The first that applies is reported.
_DIFFERENCES = {
    "connector": ("transport", "Give both the same kv_connector in --kv-transfer-config."),
    "nixl_protocol": ("wire format", "Run the same release of hexinfer on both."),
    "config.": ("model", "Serve the same model on both."),
    "weights": ("model", "Serve the same checkpoint on both."),
    "dtype": ("dtype", "Give both the same --dtype."),
    "quantization": ("quantisation", "Give both the same --quantization."),
    "kv_cache_dtype": ("KV dtype", "Give both the same --kv-cache-dtype."),
    "kv_scale.": ("KV scales", "Serve the same checkpoint on both."),
    "state.ranks": (
        "tensor parallelism",
        "This model's state moves only between equal sizes: give both one --tensor-parallel-size.",
    ),
    "state.block_size": (
        "block size",
        "Recurrent state moves at a block's end: give both the same --block-size.",
    ),
    "": ("cache format", "Give both the same --attention-backend."),
}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, name: str, text: object) -> "Address":
        found = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise HexinferError(
                f"{name} must be HOST, HOST:PORT or [IPV6]:PORT, not {brief(text)}."
            )
        port = whole_number(f"The port in {name}", int(found[3] or DEFAULT_KV_PORT), 1, 65535)
        return cls(found[1] or found[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@attrs.frozen
class Hello:
    engine_id: str
    """New at each start, so that a restarted server is never taken for the one before it."""
    side: Side
    facts: Mapping[str, str]
    """All that must be equal for one side's KV to serve the other."""
    version: int = WIRE_VERSION

    def as_json(self) -> dict[str, object]:
        return {
            "version": self.version,
            "engine_id": self.engine_id,
            "side": attrs.asdict(self.side),
            "facts": self.facts,
        }

    @classmethod
    def read(cls, fields: Fields) -> "Hello":
        if (version := fields.count("version")) not in (WIRE_VERSION, STATE_WIRE_VERSION):
            raise HexinferError(
                f"The peer's wire format is version {brief(version)}, and ours is {WIRE_VERSION}, "
                f"or {STATE_WIRE_VERSION} with recurrent state. "
                "Run the same release of hexinfer on both."
            )
        facts = fields.section("facts")
        return cls(
            read_id(fields, "engine_id"),
            read_side(fields.section("side")),
            {name: facts.text(name) for name in facts},
            version,
        )

    def check(self, peer: "Hello") -> None:
        """Refuses a peer whose KV would mean something else here."""
        names = [n for n in {**self.facts, **peer.facts} if self.facts.get(n) != peer.facts.get(n)]
        for start, (what, cure) in _DIFFERENCES.items():
            if name := next((name for name in names if name.startswith(start)), None):
                here, there = (brief(each.facts.get(name, "unset")) for each in (self, peer))
                raise HexinferError(
                    f"The two sides differ in {what}: {brief(name)} is {here} here and {there} "
                    f"on the peer. {cure}"
                )


def read_side(fields: Fields) -> Side:
    return Side(
        whole_number(f"{fields.source}: size", fields.raw("size"), 1, 1024),
        Layout(one_of(f"{fields.source}: layout", fields.raw("layout"), Layout)),
        whole_number(f"{fields.source}: block_size", fields.raw("block_size"), 1, 4096),
    )


def read_id(fields: Fields, key: str) -> str:
    if not _ID.fullmatch(text := fields.text(key)):
        raise HexinferError(
            f"{fields.source}: {key} must be 32 hexadecimal digits, not {brief(text)}."
        )
    return text


def read_json(data: bytes | bytearray, source: str) -> Fields:
    try:
        return Fields(json.loads(data), source)
    except (ValueError, RecursionError):
        raise HexinferError(f"{source} is not JSON. Check that it is a hexinfer server.") from None


def prompt_digest(keys: Sequence[int | bytes]) -> str:
    """Stands for a prompt's tokens, or for the cache keys that take their place."""
    digest = hashlib.sha256()
    for key in keys:
        if isinstance(key, bytes):
            digest.update(struct.pack("<q", -1 - len(key)) + key)
        else:
            digest.update(struct.pack("<q", key))
    return digest.hexdigest()
