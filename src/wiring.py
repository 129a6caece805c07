"""The composition root: discover an adapter, plan, and build. Only here do ports meet adapters."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence

import attrs

from .adapters.discovery import Plugin, installed_plugins
from .adapters.grammar import LLGuidanceCompiler
from .adapters.huggingface import HuggingFaceModel
from .adapters.progress import terminal_progress
from .adapters.selection import Selection, select_device, select_profile
from .domain import EngineOptions, Fields, HexinferError, Op, Plan, make_plan
from .domain.checks import brief, one_of
from .engine import Engine
from .engine.loading import start_engine
from .models import Architecture, ArchitectureReader
from .models.registry import read_architecture
from .ports import (
    Adapter,
    Checkpoint,
    KernelSettings,
    ModelSource,
    Progress,
    Runtime,
)

__all__ = ["build_engine", "open_runtime", "plan_model"]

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
    architecture = _architecture(_source(model, options), architectures)
    plugins = _plugins(adapters)
    chosen = select_profile(plugins, profile) if profile else select_device(plugins, options.device)
    return _planner(architecture, chosen, options)()


def build_engine(
    model: _Model,
    options: EngineOptions | None = None,
    *,
    adapters: Sequence[Adapter] | None = None,
    architectures: Mapping[str, ArchitectureReader] | None = None,
    progress: Progress = terminal_progress,
) -> Engine:
    """An engine for a hub name, a folder, or your own `ModelSource`.

    `adapters` are used in place of the installed plugins. `architectures` adds models, keyed by
    the class name in `config.json`.
    """
    options = options or EngineOptions()
    source = _source(model, options)
    architecture = _architecture(source, architectures)
    chosen = select_device(_plugins(adapters), options.device)
    planner = _planner(architecture, chosen, options)
    plan = planner()
    for note in plan.notes:
        _log.warning(note)
    settings = KernelSettings(
        activation_dtype=plan.activation_dtype,
        linear_backend=plan.linear_backend,
        threads=plan.threads,
        graph_buckets=plan.limits.graph_buckets if plan.graphs else (),
    )
    import torch

    # Buffers made in a caller's inference mode could not be written outside it.
    with torch.inference_mode(False):
        return start_engine(
            architecture,
            source,
            _open(chosen.adapter, settings),
            plan,
            checkpoint=functools.partial(_checkpoint, source, options),
            replan=lambda measured: planner(measured=measured),
            grammars=LLGuidanceCompiler,
            progress=progress,
        )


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


def _source(model: _Model, options: EngineOptions) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        return HuggingFaceModel(os.fspath(model), options.revision, options.download_dir)
    if not isinstance(model, ModelSource):
        raise HexinferError(f"A model is a hub name or a folder, not {brief(model)}.")
    return model


def _architecture(
    source: ModelSource, extra: Mapping[str, ArchitectureReader] | None
) -> Architecture:
    return read_architecture(Fields(source.config(), "config.json"), extra or {})


def _plugins(adapters: Sequence[Adapter] | None) -> list[Plugin]:
    return installed_plugins() if adapters is None else [Plugin.of(each) for each in adapters]


def _planner(
    architecture: Architecture, chosen: Selection, options: EngineOptions
) -> Callable[..., Plan]:
    return functools.partial(
        make_plan,
        architecture.spec,
        chosen.adapter.platform,
        chosen.device,
        options,
        environment=dict(os.environ),
        adapter=chosen.decision,
    )


def _checkpoint(source: ModelSource, options: EngineOptions) -> Checkpoint:
    from .adapters.dummy import DummyCheckpoint

    dummy = options.load_format == "dummy"
    return DummyCheckpoint(options.seed or 0) if dummy else source.checkpoint()


def _open(adapter: Adapter, settings: KernelSettings) -> Runtime:
    from .adapters.reference.ops import complete

    platform, kernels = adapter.platform, adapter.open(settings)
    runtime = complete(kernels)
    missing = [op for op in Op if op in platform.ops and getattr(kernels, op) is None]
    absent = [
        backend.name for backend in platform.backends if backend.name not in runtime.attention
    ]
    if missing or absent:
        raise HexinferError(
            f"The {platform.name} adapter declares {', '.join([*missing, *absent])}, and its "
            "open() does not return them."
        )
    return runtime
