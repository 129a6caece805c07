"""vLLM's `kv_transfer_config`: how KV moves, and perhaps which half of a pair a server is."""

import json

from ..checks import json_mapping, known_names, one_of
from ..errors import HexinferError

GLOO, NIXL = "GlooConnector", "NixlConnector"
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": None}


def read_transfer_config(name: str, value: object) -> str:
    given = json_mapping(name, value)
    known_names(f"key of {name}", given, ("kv_connector", "kv_role"))
    connector = one_of(f"{name}: kv_connector", given.get("kv_connector") or GLOO, (GLOO, NIXL))
    role = one_of(f"{name}: kv_role", given.get("kv_role") or "kv_both", _ROLES)
    return json.dumps({"kv_connector": connector, "kv_role": role})


def connector_of(config: str | None) -> str:
    return str(json.loads(config)["kv_connector"]) if config else GLOO


def role_of(config: str, given: str | None) -> str:
    role = _ROLES[json.loads(config)["kv_role"]] or given
    if role is None or given not in (None, role):
        raise HexinferError(
            "A server is one half of a pair. Give --kv-role prefill or decode, or the kv_role "
            "kv_producer or kv_consumer in --kv-transfer-config."
        )
    return role
