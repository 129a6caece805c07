"""The KV connector, on gloo and NIXL. docs/internals/distributed.md has the wire format."""

import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
from torch import Tensor
from torch.distributed import Store

from ....domain.cache.spec import CacheSpec
from ....domain.errors import HexinferError
from ....domain.kv_transfer.config import GLOO, NIXL, connector_of
from ....domain.kv_transfer.pairing import STATE_WIRE_VERSION, WIRE_VERSION, Hello
from ....domain.kv_transfer.plan import Side
from ....domain.planning.options import EngineOptions
from ....domain.planning.plan import Plan
from ....ports import ModelSource
from ....ports.connector import KVConnector
from .decode import DecodeConnector
from .facts import gather_facts
from .link import Rank, StatePool
from .over_nixl import NIXL_PROTOCOL, import_nixl
from .prefill import PrefillConnector
from .staging import Planes, as_bytes
from .transport import Group, check_peers, claim_address
from .worker import Follower, TransferWorker

# Some ranks load long before others.
_START_SECONDS = 1800


class Ranks(NamedTuple):
    """How an engine's ranks find one another."""

    store: Store
    host: str | None


def check_address(options: EngineOptions) -> None:
    """On rank 0, so that a taken port or a missing secret is reported before the model loads."""
    if options.kv_role == "prefill":
        claim_address(options).close()
    else:
        check_peers(options)


def check_connector(plan: Plan) -> None:
    """On every rank, before the model loads."""
    if connector_of(plan.options.kv_transfer_config) == NIXL:
        if not (plan.platform.host_memory or plan.device.cuda_capability):
            raise HexinferError(
                f"NixlConnector reaches host and CUDA memory, and not that of {plan.device.name}. "
                "Leave --kv-transfer-config out, and KV goes over gloo."
            )
        import_nixl()


def open_connector(
    plan: Plan,
    planes: Planes,
    state_pool: Tensor | None,
    kv_scales: Sequence[tuple[float, float]],
    source: ModelSource,
    ranks: Ranks | None,
) -> KVConnector:
    """Every rank calls it, once its cache is allocated and its graphs are captured."""
    specs, slot = _whole_specs(plan), plan.cache_groups.slot
    rank = Rank(
        sends=plan.options.kv_role == "prefill",
        number=plan.rank,
        side=Side(plan.ranks, plan.kv_cache_layout, plan.block_size),
        specs=specs,
        planes=as_bytes(planes, plan.kv_cache_layout),
        windows=[layer.window for layer in plan.model.attention],
        group_of=plan.cache_groups.group_of,
        state=StatePool(slot, state_pool) if slot and state_pool is not None else None,
    )
    facts = {} if plan.rank else gather_facts(plan, specs, kv_scales, source)
    return connect(rank, facts, plan.options, ranks)


def connect(
    rank: Rank, facts: Mapping[str, str], options: EngineOptions, ranks: Ranks | None = None
) -> KVConnector:
    """The same for any cache, with no model."""
    group, rank = None, attrs.evolve(rank, connector=connector_of(options.kv_transfer_config))
    if rank.connector != GLOO:
        facts = {**facts, "connector": rank.connector, "nixl_protocol": NIXL_PROTOCOL}
    if ranks is not None:
        group = Group(ranks.store, "kv", rank.number, rank.side.size, ranks.host, _START_SECONDS)
    worker = TransferWorker(rank, group)
    if group and rank.number:
        return Follower(worker, group)
    kind = PrefillConnector if rank.sends else DecodeConnector
    version = STATE_WIRE_VERSION if rank.state else WIRE_VERSION
    try:
        return kind(worker, Hello(secrets.token_hex(16), rank.side, facts, version), options)
    except BaseException:
        worker.close()
        raise


def _whole_specs(plan: Plan) -> tuple[CacheSpec, ...]:
    backend = next(each for each in plan.platform.backends if each.name == plan.attention_backend)
    model = attrs.evolve(plan.whole_model, dtype=plan.dtype)
    layers = range(len(model.attention))
    return tuple(backend.cache_spec(model, layer, plan.kv_cache_dtype) for layer in layers)
