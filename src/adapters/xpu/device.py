"""The device port on `torch.xpu`: transfers that do not wait, and XPU graphs."""

from collections.abc import Callable, Sequence

import torch

from ...domain.dtypes import DType
from ...domain.errors import HexinferError, one_line
from ...ports import Command, Mirror, Program
from ..shared.torch_device import Loop, PinnedMirror, TorchDevice, memory_errors
from ..shared.triton.graphs import GraphProgram, ScopedProgram, Work

_WITHOUT_GRAPHS = "Run with --enforce-eager, or set HEXINFER_XPU_ENABLE_GRAPH=0."


class XpuDevice(TorchDevice):
    """It has no `measure_graphs`, so the budget sets nothing aside for them."""

    asynchronous = True

    def __init__(self, tensor_device: str, graph_buckets: Sequence[int]) -> None:
        if graph_buckets and not hasattr(torch.xpu, "XPUGraph"):
            raise HexinferError(
                f"XPU graphs need torch 2.11 or later, not {torch.__version__}. {_WITHOUT_GRAPHS}"
            )
        self.index = torch.xpu.current_device()
        # A tensor's own device has an index if its kind has any.
        super().__init__(torch.empty(0, device=tensor_device).device)
        self._buckets = graph_buckets

    def mirror(self, rows: int, columns: int, dtype: DType) -> Mirror:
        return PinnedMirror(self.zeros((rows, columns), dtype), self._record)

    def compile(self, commands: Sequence[Command]) -> Program:
        with torch.xpu.device(self.index):
            program = self._captured(commands) if self._buckets else Loop(tuple(commands))
        return ScopedProgram(program, lambda: torch.xpu.device(self.index))

    def _captured(self, commands: Sequence[Command]) -> Program:
        pool, stream = torch.xpu.graph_pool_handle(), torch.xpu.Stream(self.index)

        def capture(work: Work) -> Work:
            graph = torch.xpu.XPUGraph()
            with torch.xpu.graph(graph, pool, stream):
                work()
            return graph.replay

        try:
            with memory_errors():
                return GraphProgram(commands, self._buckets, capture)
        except RuntimeError as error:
            raise HexinferError(
                f"An XPU graph could not be captured ({one_line(error)}). {_WITHOUT_GRAPHS}"
            ) from error

    def _record(self) -> Callable[[], None]:
        event: torch.xpu.Event = torch.xpu.current_stream(self.index).record_event()
        return event.synchronize
