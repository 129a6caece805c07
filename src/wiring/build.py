"""From a model and its options to a plan, and to an engine on one rank or several."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ..adapters.distributed.launcher import (
    Launch,
    current_accelerator,
    end_on_interrupt,
    find_launch,
    join_launch,
    require_accelerators,
    require_distributed,
    take_accelerator,
)
from ..adapters.grammar import LLGuidanceCompiler
from ..adapters.io.images import ImageOpener
from ..adapters.io.progress import no_progress, terminal_progress
from ..domain import EngineOptions, Fields, HexinferError, Plan, make_plan
from ..domain.checks import one_of
from ..domain.errors import one_line
from ..domain.planning.advice import plan_or_advise
from ..domain.planning.draft import make_plan_with_draft
from ..domain.planning.pooling import make_pooling_plan
from ..domain.planning.stages import memory_to_deal
from ..domain.requests.lora import LoRARequest
from ..domain.requests.pooling import cannot
from ..engine import Engine
from ..engine.pooling.core import PoolingEngine
from ..engine.pooling.startup import start_pooling_engine
from ..engine.requests.lora_library import LoraLibrary
from ..engine.runner.loading import Connect, Startup
from ..engine.speculation.loading import DraftFiles
from ..engine.startup import start_engine, start_follower
from ..models import Architecture, ArchitectureReader
from ..models.pooling.architecture import PoolingArchitecture
from ..models.pooling.registry import read_pooling_architecture
from ..models.registry import read_architecture
from ..ports import Adapter, KernelSettings, ModelSource, Progress, Runtime
from ..ports.collective import Ranks
from .discovery import Plugin, installed_plugins
from .drafts import open_draft
from .families import installed_families
from .images import with_images
from .loras import open_loras
from .selection import Selection, select_device, select_profile
from .sources import open_checkpoint, open_source

if TYPE_CHECKING:
    from ..adapters.distributed.group import TorchRanks

_log = logging.getLogger("hexinfer")
_Model = str | os.PathLike[str] | ModelSource


def plan_model(
    model: _Model,
    options: EngineOptions | None = None,
    *,
    profile: str | None = None,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
) -> Plan:
    """What `build_engine` would decide, from `config.json` alone.

    `profile` is a device's name or a file from `hexinfer doctor --json`, in place of this machine.
    """
    options = options or EngineOptions()
    source = open_source(model, options)
    architecture = _architecture(source, options, architectures)
    draft = open_draft(options, source, architecture, architectures or {})
    plugins = _plugins(adapters)
    chosen = select_profile(plugins, profile) if profile else select_device(plugins, options.device)
    return plan_or_advise(_planner(architecture, draft, chosen), options)


def build_engine(
    model: _Model,
    options: EngineOptions | None = None,
    *,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
    progress: Progress = terminal_progress,
    loras: Sequence[LoRARequest] = (),
) -> Engine:
    """An engine for a hub name, a folder, a GGUF file, or your own `ModelSource`.

    `adapters` are used in place of the installed plugins. `architectures` adds models, keyed by
    the class name in `config.json`. With several ranks, it starts the others. Under
    torchrun they are there already: on them it never returns, and exits once rank 0 has closed.
    `loras` are checked before the model's weights are read.
    """
    engine = build_any_engine(
        model,
        options,
        adapters=adapters,
        architectures=architectures,
        progress=progress,
        loras=loras,
        pools=False,
    )
    assert isinstance(engine, Engine)
    return engine


def build_any_engine(
    model: _Model,
    options: EngineOptions | None = None,
    *,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
    progress: Progress = terminal_progress,
    loras: Sequence[LoRARequest] = (),
    pools: bool = True,
) -> Engine | PoolingEngine:
    """As `build_engine`, but a model that embeds or scores gets its own kind, if `pools`."""
    options = options or EngineOptions()
    follow_if_asked(model, options, adapters=adapters, architectures=architectures)
    with contextlib.ExitStack() as resources:
        ranks = None
        if launch := find_launch(options.world_size):
            ranks = resources.enter_context(contextlib.closing(_join(launch, options)))
        choice = _choose(model, options, adapters, architectures, ranks)
        for note in choice.plan.notes:
            _log.warning(note)
        if isinstance(choice.architecture, PoolingArchitecture):
            if not pools:
                raise cannot(choice.plan.model, "generate text")
            return _pooling_engine(choice, choice.architecture, progress)
        library = open_loras(model, choice.architecture, choice.plan, loras)
        if options.world_size > 1 and ranks is None:
            if isinstance(model, ModelSource) or adapters is not None or architectures:
                raise HexinferError(
                    "Local workers cannot be handed `adapters`, `architectures` or a ModelSource. "
                    "Run this script under torchrun, where each rank makes its own."
                )
            ranks = resources.enter_context(_local_workers(os.fspath(model), choice))
            memories = _memories(ranks, choice.selection, options)
            if len(set(memories)) > 1:  # the plan took them to be equal
                planner = functools.partial(choice.planner, memories=memories)
                choice = choice._replace(planner=planner, plan=plan_or_advise(planner, options))
        engine = _lead(choice, library, ranks, progress, resources)
        resources.pop_all()
    return engine


def follow_if_asked(
    model: _Model,
    options: EngineOptions,
    *,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
) -> None:
    """On a rank above 0 under torchrun, follows rank 0 and then exits. Elsewhere, does nothing."""
    launch = find_launch(options.world_size)
    if launch and options.data_parallel_size > 1:
        raise HexinferError(
            "--data-parallel-size does not work under torchrun. Start each replica by itself, "
            "and list them for `hexinfer route --replicas`."
        )
    if launch and launch.rank:
        end_on_interrupt()
        follow(_join(launch, options), model, options, adapters, architectures)
        raise SystemExit(0)


def follow(
    ranks: "TorchRanks",
    model: _Model,
    options: EngineOptions,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
) -> None:
    """The whole life of a rank above 0. Why it could not start goes to rank 0 too."""
    with contextlib.closing(ranks), contextlib.ExitStack() as resources, _ordinary_tensors():
        try:
            choice = _choose(model, options, adapters, architectures, ranks)
            run = start_follower(_startup(choice, ranks, no_progress, resources), ranks)
        except Exception as error:
            ranks.report(str(error) if isinstance(error, HexinferError) else one_line(error))
            raise
        run()


def open_runtime(device: str | Adapter = "auto", settings: KernelSettings | None = None) -> Runtime:
    """A device's ops with no model, to bind to your own tensors."""
    if isinstance(device, str):
        chosen = select_device(installed_plugins(), device)
    else:
        chosen = select_device([Plugin.of(device)], device.platform.name)
    settings = settings or KernelSettings(threads=chosen.device.cores)
    names = [backend.name for backend in chosen.adapter.platform.linear_backends]
    name = one_of("linear_backend", settings.linear_backend, ("auto", *names))
    linear_backend = names[0] if name == "auto" else name
    return _open(chosen.adapter, attrs.evolve(settings, linear_backend=linear_backend))


class _Choice(NamedTuple):
    source: ModelSource
    architecture: Architecture | PoolingArchitecture
    selection: Selection
    planner: Callable[..., Plan]
    plan: Plan
    draft: DraftFiles | None


def _choose(
    model: _Model,
    options: EngineOptions,
    adapters: Sequence[Adapter] | None,
    architectures: Mapping[str, ArchitectureReader] | None,
    ranks: Ranks | None,
) -> _Choice:
    source = open_source(model, options)
    architecture = _architecture(source, options, architectures)
    chosen = select_device(_plugins(adapters), options.device)
    follows = ranks and ranks.rank
    draft = None if follows else open_draft(options, source, architecture, architectures or {})
    planner = _planner(architecture, draft, chosen)
    if ranks:
        memories = _memories(ranks, chosen, options)
        planner = functools.partial(
            planner, rank=ranks.rank, neighbours=ranks.neighbours, memories=memories
        )
    plan = plan_or_advise(planner, options)
    return _Choice(source, architecture, chosen, planner, plan, draft)


def _memories(ranks: Ranks, chosen: Selection, options: EngineOptions) -> list[int]:
    """Each rank's. All of them call it."""
    platform = chosen.adapter.platform
    if not platform.host_memory:
        require_accelerators(ranks.neighbours)
    own = memory_to_deal(platform, chosen.device, options, ranks.neighbours)
    return [int(each) for each in ranks.share(str(own).encode())]


def _lead(
    choice: _Choice,
    loras: LoraLibrary,
    ranks: "TorchRanks | None",
    progress: Progress,
    resources: contextlib.ExitStack,
) -> Engine:
    """The engine takes over what `resources` holds."""
    owned = resources.pop_all()
    resources.push(owned)
    with _ordinary_tensors():
        startup = _startup(choice, ranks, progress, owned)
        engine = start_engine(startup, LLGuidanceCompiler, loras, choice.draft)
    weakref.finalize(engine, owned.close)  # at exit too
    return engine


def _pooling_engine(
    choice: _Choice, architecture: PoolingArchitecture, progress: Progress
) -> PoolingEngine:
    source, plan = choice.source, choice.plan
    with _ordinary_tensors():
        runtime, tokenizer = (
            _open(choice.selection.adapter, kernel_settings(plan)),
            source.tokenizer(),
        )
        checkpoint = open_checkpoint(source, plan.options)
        return start_pooling_engine(architecture, plan, runtime, tokenizer, checkpoint, progress)


def kernel_settings(plan: Plan) -> KernelSettings:
    return KernelSettings(
        activation_dtype=plan.activation_dtype,
        linear_backend=plan.linear_backend,
        threads=plan.threads,
        graph_buckets=plan.limits.graph_buckets if plan.graphs else (),
        mixed_buckets=plan.mixed_buckets,
        float_weights=not plan.quantization.schemes,
    )


def _startup(
    choice: _Choice, ranks: "TorchRanks | None", progress: Progress, resources: contextlib.ExitStack
) -> Startup:
    source, plan = choice.source, choice.plan
    assert isinstance(choice.architecture, Architecture)
    apart = ranks and ranks.neighbours < ranks.size and plan.options.load_format != "dummy"
    return Startup(
        architecture=choice.architecture,
        source=source,
        runtime=_open(choice.selection.adapter, kernel_settings(plan)),
        plan=plan,
        checkpoint=functools.partial(open_checkpoint, source, plan.options),
        replan=lambda measured: choice.planner(plan.options, measured=measured),
        progress=progress,
        resources=resources,
        open_image=ImageOpener(plan.options),
        ranks=ranks,
        connect=_connect(source, plan, ranks) if plan.options.kv_role else None,
        fingerprint=functools.partial(_fingerprint, source) if apart else None,
    )


def _fingerprint(source: ModelSource) -> str:
    from ..adapters.distributed.fingerprint import fingerprint

    return fingerprint(source.checkpoint())


def _connect(source: ModelSource, plan: Plan, ranks: "TorchRanks | None") -> Connect:
    require_distributed()
    from ..adapters.distributed import kv_transfer

    kv_transfer.check_connector(plan)
    if plan.rank == 0:
        kv_transfer.check_address(plan.options)
    others = kv_transfer.Ranks(ranks.store, ranks.host) if ranks else None
    return lambda plan, cache, scales: kv_transfer.open_connector(
        plan, cache.planes, cache.pool, scales, source, others
    )


def _ordinary_tensors() -> contextlib.AbstractContextManager[object]:
    """Buffers made in a caller's inference mode could not be written outside it."""
    import torch

    return torch.inference_mode(False)


def _join(launch: Launch, options: EngineOptions) -> "TorchRanks":
    require_distributed()
    if options.device != "cpu":
        take_accelerator(launch.local_rank)
    return join_launch(launch, options.pipeline_parallel_size)


def _local_workers(model: str, choice: _Choice) -> contextlib.AbstractContextManager["TorchRanks"]:
    require_distributed()
    from ..adapters.distributed.workers import local_workers

    plan, first, size = choice.plan, None, choice.plan.options.world_size
    threads = plan.threads if plan.platform.host_memory else None
    if not plan.platform.host_memory:
        first = current_accelerator()
        require_accelerators(first + size)
    open_checkpoint(choice.source, plan.options)  # so that only one rank downloads it
    options = attrs.asdict(plan.options) | {"device": plan.decisions["adapter"].value}
    job = {"model": model, "options": options, "first_accelerator": first}
    return local_workers("hexinfer.worker", size, plan.stage.count, threads, job)


def _architecture(
    source: ModelSource, options: EngineOptions, extra: Mapping[str, ArchitectureReader] | None
) -> Architecture | PoolingArchitecture:
    config, tokenizer = Fields.of(source.config(), "config.json"), functools.cache(source.tokenizer)
    own = not set(config.texts("architectures")).isdisjoint(extra or ())
    if not own and (pooling := read_pooling_architecture(config, options, tokenizer)):
        return pooling
    model = read_architecture(config, extra or {}, installed_families())
    return with_images(model, source, options)


def _plugins(adapters: Sequence[Adapter] | None) -> list[Plugin]:
    return installed_plugins() if adapters is None else [Plugin.of(each) for each in adapters]


def _planner(
    architecture: Architecture | PoolingArchitecture, draft: DraftFiles | None, chosen: Selection
) -> Callable[..., Plan]:
    make: Callable[..., Plan] = make_pooling_plan if architecture.spec.pooling else make_plan
    return functools.partial(
        functools.partial(make_plan_with_draft, draft.speculator.spec) if draft else make,
        architecture.spec,
        chosen.adapter.platform,
        chosen.device,
        environment=dict(os.environ),
        adapter=chosen.decision,
    )


def _open(adapter: Adapter, settings: KernelSettings) -> Runtime:
    from ..adapters.reference.runtime import complete

    platform, kernels = adapter.platform, adapter.open(settings)
    runtime = complete(kernels)
    opened = {*kernels.table, *runtime.attention, *runtime.latent_attention}
    declared = [*sorted(platform.own_ops), *(backend.name for backend in platform.backends)]
    if missing := [name for name in declared if name not in opened]:
        raise HexinferError(
            f"The {platform.name} adapter declares {', '.join(missing)}, and its open() does not "
            "return them."
        )
    return runtime
