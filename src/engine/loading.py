"""From a plan and opened ports to a running engine."""

import logging
from collections.abc import Callable

import attrs

from ..domain.budget import Footprint
from ..domain.decision import Decision
from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from ..domain.plan import Plan
from ..domain.sampling import SamplingParams
from ..domain.units import format_bytes
from ..models import Architecture, Model, WeightLoader
from ..ports import (
    Checkpoint,
    GrammarCompiler,
    GraphMeter,
    ModelSource,
    OpenTokenizer,
    Progress,
    Runtime,
)
from .core import Engine
from .replay_check import replay_differs
from .runner import BoundModel, EagerProgram, Runner

_log = logging.getLogger("hexinfer")
_SUGGESTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NAMES_SHOWN = 12


def start_engine(
    architecture: Architecture,
    source: ModelSource,
    runtime: Runtime,
    plan: Plan,
    *,
    checkpoint: Callable[[], Checkpoint],
    replan: Callable[[Footprint], Plan],
    grammars: Callable[[OpenTokenizer], GrammarCompiler],
    progress: Progress,
) -> Engine:
    """Loads the weights, plans again with what they really took, and allocates the cache."""
    import torch

    tokenizer = source.tokenizer()
    config = Fields(source.config(), "config.json")
    generation = Fields(source.generation_config(), "generation_config.json")
    end_ids = generation.counts("eos_token_id") or config.counts("eos_token_id")
    if tokenizer is not None and tokenizer.end_id is not None:
        end_ids += (tokenizer.end_id,)
    default_params = _suggested_params(generation)
    try:
        model, weights = _load(architecture, checkpoint(), runtime, plan, progress)
        measured = attrs.evolve(
            plan.memory.footprint, weights=weights, measured=frozenset({"weights"})
        )
        if plan.counts_graph_memory and isinstance(runtime.device, GraphMeter):
            graphs = runtime.device.measure_graphs(
                BoundModel(model, runtime, plan, tokenizer, blocks=1).step_commands
            )
            measured = attrs.evolve(
                measured, graphs=graphs, measured=measured.measured | {"graphs"}
            )
        estimated, plan = plan, replan(measured)
        bound = BoundModel(model, runtime, plan, tokenizer, plan.memory.blocks)
        runner, plan = _checked_runner(bound, plan)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise _out_of_memory(plan) from error
    for note in plan.notes:
        if note not in estimated.notes:
            _log.warning(note)
    return Engine(
        plan,
        runner,
        tokenizer,
        end_ids={token for token in end_ids if token < plan.model.vocab_size},
        default_params=default_params,
        grammars=grammars(tokenizer) if isinstance(tokenizer, OpenTokenizer) else None,
    )


def _load(
    architecture: Architecture,
    checkpoint: Checkpoint,
    runtime: Runtime,
    plan: Plan,
    progress: Progress,
) -> tuple[Model, int]:
    layers = (*plan.model.linears, plan.model.head)
    with progress("Loading", sum(layer.outputs * layer.inputs for layer in layers)) as advance:
        weights = WeightLoader(checkpoint, runtime, plan, advance)
        model = architecture.load(weights)
    if unused := weights.unused:
        more = f" and {len(unused) - _NAMES_SHOWN} more" if len(unused) > _NAMES_SHOWN else ""
        _log.warning(
            "The checkpoint has tensors that %s does not use: %s%s. Check its config.json.",
            plan.model.architecture,
            ", ".join(unused[:_NAMES_SHOWN]),
            more,
        )
    return model, weights.nbytes


def _checked_runner(bound: BoundModel, plan: Plan) -> tuple[Runner, Plan]:
    """Graphs that do not compute what the commands do are dropped, and the plan says so."""
    program, eager = bound.device.compile(bound.step_commands), EagerProgram(bound.step_commands)
    bucket = replay_differs(bound, program, eager, plan) if plan.graphs else None
    head = EagerProgram(bound.head_commands)
    if bucket is None:
        return Runner(bound, program, head), plan
    note = (
        f"Graphs are off: on {plan.device.name}, replaying a batch of {bucket} differs from "
        "running it eagerly. --enforce-eager skips this check."
    )
    decisions = {**plan.decisions, "graphs": Decision("off", "replay differs from eager", (note,))}
    return Runner(bound, eager, head), attrs.evolve(plan, graphs=False, decisions=decisions)


def _suggested_params(generation: Fields) -> SamplingParams:
    suggested = {name: generation[name] for name in _SUGGESTED if generation.has(name)}
    if not generation.flag("do_sample", True):
        suggested["temperature"] = 0
    try:
        return SamplingParams.from_keywords(suggested)
    except HexinferError as error:
        _log.warning("Ignoring the sampling settings in %s: %s", generation.source, error)
        return SamplingParams()


def _out_of_memory(plan: Plan) -> HexinferError:
    memory, footprint = plan.memory, plan.memory.footprint
    return HexinferError(
        f"{plan.device.name} ran out of memory at start-up. The budget was "
        f"{format_bytes(memory.requested.value)}: {format_bytes(footprint.weights)} of weights, "
        f"{format_bytes(footprint.total - footprint.weights)} of working memory and "
        f"{format_bytes(memory.kv_cache)} of KV cache. "
        f"Run with --kv-cache-memory-bytes {memory.kv_cache // 2}."
    )
