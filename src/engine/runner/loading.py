"""One rank's model, from a plan and opened ports to programs that are ready to run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import attrs

from ...domain.decision import Decision
from ...domain.errors import HexinferError
from ...domain.planning.budget import Footprint
from ...domain.planning.plan import Plan
from ...domain.units import format_bytes
from ...models import Architecture
from ...models.graph.model import Model
from ...models.loading.tensors import TensorReader
from ...models.loading.weights import WeightLoader
from ...models.lora.slots import LoraSlots
from ...models.parallel.ops import split_runtime
from ...models.vision.encoder import VisionEncoder
from ...ports import (
    Checkpoint,
    GraphMeter,
    ModelSource,
    Program,
    Progress,
    Runtime,
    Tokenizer,
)
from ...ports.collective import Ranks
from ...ports.connector import KVConnector
from ...ports.images import OpenImage
from ...ports.ops.lora import LORA
from ..parallel.agreement import check_same, check_same_plan, found_in_stage, with_smallest_cache
from ..parallel.broadcast import BroadcastDevice
from .bound_model import BoundModel
from .cache import Cache
from .programs import EagerProgram, Programs
from .replay_check import replay_differs

_Scales = Sequence[tuple[float, float]]
Connect = Callable[[Plan, Cache, _Scales], KVConnector]
"""Opens a rank's KV connector on its cache, and each layer's key and value scales."""

_log = logging.getLogger("hexinfer")


@attrs.frozen(kw_only=True, eq=False)
class Startup:
    """What one rank starts from."""

    architecture: Architecture
    source: ModelSource
    runtime: Runtime
    plan: Plan
    checkpoint: Callable[[], Checkpoint]
    replan: Callable[[Footprint], Plan]
    progress: Progress
    resources: ExitStack
    """Closed when the rank ends."""
    open_image: OpenImage
    ranks: Ranks | None = None
    connect: Connect | None = None
    fingerprint: Callable[[], str] | None = None
    """Of the weights, where each machine has its own copy."""


class _Ready(NamedTuple):
    plan: Plan
    bound: BoundModel
    programs: Programs
    connector: KVConnector | None
    vision: VisionEncoder | None
    """Only rank 0 has it. The others are sent its embeddings with each step."""


def load_rank(
    startup: Startup, tokenizer: Tokenizer | None, broadcast: BroadcastDevice | None
) -> _Ready:
    runtime, plan, ranks = startup.runtime, startup.plan, startup.ranks
    with memory_refusal(lambda: plan):
        if ranks:
            check_same_plan(ranks, plan, startup.source.config())
            if startup.fingerprint:
                check_same(ranks, {"their weights": startup.fingerprint()})
            if plan.ranks > 1:
                runtime = split_runtime(runtime, ranks.connect(runtime.device), plan)
        model, weights, kv_scales = load_model(startup, runtime)
        vision = _load_vision(startup)
        weights += vision.weight_bytes if vision else 0
        measured = attrs.evolve(
            plan.memory.footprint, weights=weights, measured=frozenset({"weights"})
        )
        together = ranks if plan.ranks > 1 else None
        if plan.counts_graph_memory and isinstance(runtime.device, GraphMeter):
            commands = BoundModel(model, runtime, plan, tokenizer, blocks=1).step_commands
            _meet(together)
            graphs = runtime.device.measure_graphs(commands)
            del commands
            measured = attrs.evolve(
                measured, graphs=graphs, measured=measured.measured | {"graphs"}
            )
        plan = startup.replan(measured)
        plan = with_smallest_cache(ranks, plan) if ranks else plan
        own, runtime = runtime.device, attrs.evolve(runtime, device=broadcast or runtime.device)
        bound = BoundModel(model, runtime, plan, tokenizer, plan.memory.blocks, own_device=own)
        step, plan = checked_step(bound, plan, together)
    if together:
        # NCCL cannot end while a graph holds its work, so the graphs go before the ranks do.
        held = [step]
        startup.resources.callback(held.clear)
        step = EagerProgram(held)
    if ranks and broadcast:
        check_same(ranks, {"their buffers": broadcast.mirror_shapes})
    connector = None
    if startup.connect:
        connector = startup.connect(plan, bound.cache, kv_scales)
        startup.resources.callback(connector.close)
        _meet(ranks)
    if ranks:
        ranks.mark_loaded()
    send_lora = EagerProgram([bound.loras.loader] if bound.loras and bound.loras.loader else [])
    programs = Programs(step, EagerProgram(bound.head_commands), send_lora)
    return _Ready(plan, bound, programs, connector, vision)


def load_model(startup: Startup, runtime: Runtime) -> tuple[Model, int, _Scales]:
    plan, graph = startup.plan, startup.architecture.graph
    tensors = TensorReader(startup.checkpoint(), plan.dtype, graph.renames, graph.unused)
    total = sum(layer.outputs * layer.inputs for layer in (*plan.model.linears, plan.model.head))
    with startup.progress("Loading", total) as advance:
        loras = LoraSlots(runtime[LORA], plan) if plan.options.enable_lora else None
        weights = WeightLoader(tensors, runtime, plan, advance, loras)
        model = Model(graph, weights)
    if startup.ranks:
        tensors.share_reads(startup.ranks.share)
    tensors.report_unused(plan.model.architecture, graph.required, warn=plan.leads)
    return model, weights.nbytes, weights.cache_scales


def _load_vision(startup: Startup) -> VisionEncoder | None:
    plan, vision = startup.plan, startup.architecture.vision
    if vision is None or plan.model.vision is None or not plan.leads:
        return None
    try:
        return VisionEncoder(vision, startup.checkpoint(), startup.runtime, plan)
    except HexinferError as error:
        raise HexinferError(f"{error} Or run with --language-model-only.") from None


def _meet(ranks: Ranks | None) -> None:
    """A rank that has failed says so here, where the others would wait for it in a collective."""
    if ranks:
        ranks.share(b"")


def checked_step(bound: BoundModel, plan: Plan, ranks: Ranks | None = None) -> tuple[Program, Plan]:
    """Graphs that do not compute what the commands do are dropped, and the plan says so.

    With `ranks`, the commands exchange among them, and a stage keeps or drops its graphs as one.
    """
    _meet(ranks)
    program, eager = bound.device.compile(bound.step_commands), EagerProgram(bound.step_commands)
    _meet(ranks)
    bucket = replay_differs(bound, program, eager, plan) if plan.graphs else None
    bucket = found_in_stage(ranks, plan, bucket) if ranks else bucket
    if bucket is None:
        return program, plan
    note = (
        f"Graphs are off: on {plan.device.name}, replaying a batch of {bucket} differs from "
        "running it eagerly. --enforce-eager skips this check."
    )
    decisions = {**plan.decisions, "graphs": Decision("off", "replay differs from eager", (note,))}
    return eager, attrs.evolve(plan, graphs=False, decisions=decisions)


@contextmanager
def memory_refusal(plan: Callable[[], Plan]) -> Iterator[None]:
    """Explains running out of memory by the plan as it then is."""
    import torch

    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise _out_of_memory(plan()) from error


def _out_of_memory(plan: Plan) -> HexinferError:
    memory, footprint = plan.memory, plan.memory.footprint
    return HexinferError(
        f"{plan.device.name} ran out of memory at start-up. The budget was "
        f"{format_bytes(memory.requested.value)}: {format_bytes(footprint.weights)} of weights, "
        f"{format_bytes(footprint.total - footprint.weights)} of working memory and "
        f"{format_bytes(memory.kv_cache)} of KV cache. "
        f"Run with --kv-cache-memory-bytes {memory.kv_cache // 2}."
    )
