"""`torch.xpu` as hexinfer sees it, with signatures and fields taken from the installed torch."""

import ast
import contextlib
import functools
import inspect
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.xpu as real

from hexinfer.domain.units import GIB


def like(function, behaviour):
    """Takes just the calls that torch's function does, and passes the arguments on by name."""
    signature = inspect.signature(function)

    def fake(*arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return behaviour(**{k: v for k, v in bound.arguments.items() if k != "self"})

    return fake


@functools.cache
def native_fields(name):
    """A CPU build lacks torch's native XPU classes, and still ships their declarations."""
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    body = stubs[stubs.index(f"\nclass {name}") :].split("\n\n# ")[0].split("\nclass ")[1]
    [found] = ast.parse(f"class {body}").body
    return {line.target.id for line in found.body if isinstance(line, ast.AnnAssign)}


def instance(kind, native=None, **members):
    """An object with only these members, each of which the real one must have."""
    for name, member in members.items():
        if callable(member):
            members[name] = functools.partial(like(getattr(kind, name), member), None)
        else:
            assert name in native_fields(native), f"{native} has no {name}."
    return types.SimpleNamespace(**members)


class _ByCaller:
    """A module that is another for hexinfer, so that torch's own code is left alone."""

    def __init__(self, module, members):
        self.__module, self.__members = module, members

    def __getattr__(self, name):
        if not sys._getframe(1).f_globals["__name__"].startswith("hexinfer."):
            return getattr(self.__module, name)
        if name not in self.__members:
            # No `except Exception` hides this.
            pytest.fail(f"hexinfer used {self.__module.__name__}.{name} on an XPU.")
        if self.__members[name] is None:
            raise AttributeError(name)
        return self.__members[name]


class FakeXpu:
    """One GPU. Its streams and graphs are those of `open_queue()`, as in `support.sycl`."""

    def __init__(self, monkeypatch, open_queue=None):
        self.members, self.graphs, self.replays = {}, 0, 0
        self._open_queue, self._current = open_queue, "default"
        properties = {"name": "Intel Arc", "total_memory": 30 * GIB, "gpu_subslice_count": 2}
        self.answer(
            is_available=lambda: True,
            current_device=lambda: 0,
            device=lambda device: contextlib.nullcontext(),
            get_device_properties=lambda device: instance(
                None, "_XpuDeviceProperties", **properties
            ),
            mem_get_info=lambda device: (29 * GIB, 30 * GIB),
            empty_cache=lambda: None,
            current_stream=lambda device: self._stream(self._current),
            Stream=lambda device, priority, kwargs: self._stream("side"),
            graph_pool_handle=lambda: (0, 1),
            XPUGraph=lambda keep_graph: self._graph(),
            graph=self._capture,
        )
        monkeypatch.setattr(torch, "xpu", _ByCaller(real, self.members))
        monkeypatch.setattr(torch, "cuda", _ByCaller(sys.modules["torch.cuda"], {}))
        empty = torch.empty  # without a GPU, nothing can be pinned
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))

    def answer(self, **behaviours):
        self.members |= {name: like(getattr(real, name), how) for name, how in behaviours.items()}

    def _stream(self, name):
        queue = self._open_queue(name)

        def record_event(event):
            return instance(real.Event, synchronize=queue.finish)

        members = {"sycl_queue": queue.address, "record_event": record_event}
        return instance(real.Stream, "_XpuStreamBase", **members)

    def _graph(self):
        def replay():
            self.replays += 1
            self._open_queue(self._current).replay(graph.recorded)

        graph = instance(real.XPUGraph, replay=replay)
        return graph

    @contextlib.contextmanager
    def _capture(self, xpu_graph, pool, stream):
        queue = self._open_queue("side")
        assert stream.sycl_queue == queue.address, "It captures on the stream that others use."
        self.graphs, self._current = self.graphs + 1, "side"
        queue.begin_graph()
        try:
            yield
        finally:
            xpu_graph.recorded, self._current = queue.end_graph(), "default"
