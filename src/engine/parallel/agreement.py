"""What the ranks settle at start-up: one model run one way, the cache's size, and graphs."""

import hashlib
import json
from collections.abc import Mapping

import attrs

from ...domain.checks import brief
from ...domain.errors import HexinferError
from ...domain.model.quantization.schemes import UNQUANTIZED
from ...domain.planning.plan import Plan
from ...ports.collective import Ranks
from .broadcast import ORDERS_VERSION

# These may differ from machine to machine. What must not differ about them is in the plan.
_OWN_OPTIONS = (
    "device",
    "download_dir",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "kv_secret",  # rank 0 alone uses it, and it must not cross the network
    "linear_backend",
    "threads",
    "tokenizer",
)
# Where a model is kept, and what saved it.
_OWN_CONFIG = ("_name_or_path", "transformers_version")


def check_same_plan(ranks: Ranks, plan: Plan, config: Mapping[str, object]) -> None:
    settings = {key: value for key, value in config.items() if key not in _OWN_CONFIG}
    options, stages = attrs.asdict(plan.options), plan.decisions.get("pipeline_parallel_size")
    check_same(
        ranks,
        {
            "the version of hexinfer's orders": ORDERS_VERSION,
            "config.json": hashlib.sha256(
                json.dumps(settings, sort_keys=True).encode()
            ).hexdigest(),
            **{name: value for name, value in options.items() if name not in _OWN_OPTIONS},
            "being a CPU": plan.platform.host_memory,
            "summing int8 layers": plan.sharding.sums_int8 and plan.quantization != UNQUANTIZED,
            "dtype": plan.dtype,
            "the activations' dtype": plan.activation_dtype,
            "kv_cache_dtype": plan.kv_cache_dtype,
            "kv_cache_layout": plan.kv_cache_layout,
            # Ranks that split a layer must round a step up alike, and capture together.
            "using graphs": plan.ranks > 1 and plan.graphs,
            "measuring graphs": plan.ranks > 1 and plan.counts_graph_memory,
            "their stages": stages and stages.reason,
            "max_num_seqs": plan.limits.sequences,
            "max_num_batched_tokens": plan.limits.tokens,
        },
    )


def check_same(ranks: Ranks, facts: Mapping[str, object]) -> None:
    first, *others = map(json.loads, ranks.share(json.dumps(facts).encode()))
    for rank, theirs in enumerate(others, start=1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise HexinferError(
                    f"The ranks differ in {name}: rank 0 has {brief(first.get(name))}, and rank "
                    f"{rank} has {brief(theirs.get(name))}. Start all with one version of "
                    "hexinfer, one model and the same options."
                )


def found_in_stage(ranks: Ranks, plan: Plan, own: int | None) -> int | None:
    """The first finding among the ranks of this one's stage."""
    shared, first = ranks.share(json.dumps(own).encode()), ranks.rank - plan.rank
    return next(filter(None, map(json.loads, shared[first : first + plan.ranks])), None)


def with_smallest_cache(ranks: Ranks, plan: Plan) -> Plan:
    """One scheduler hands out the blocks of every rank, so all have as many as the poorest."""
    own = json.dumps([plan.memory.blocks, plan.max_model_len]).encode()
    counts, contexts = zip(*map(json.loads, ranks.share(own)), strict=True)
    blocks, context = min(counts), plan.memory.max_model_len
    if min(contexts) < context.value:
        rank = contexts.index(min(contexts))
        note = f"The context is cut to {min(contexts)} tokens to fit the cache of rank {rank}."
        context = attrs.evolve(
            context, value=min(contexts), reason="what the smallest cache holds", warnings=(note,)
        )
    memory = attrs.evolve(
        plan.memory,
        blocks=blocks,
        kv_cache=blocks * plan.cache_groups.block_bytes,
        max_model_len=context,
    )
    return attrs.evolve(plan, memory=memory)
