"""The device port on `torch.cuda`: transfers that do not wait, and CUDA graphs."""

import gc
from collections.abc import Callable, Sequence

import torch

from ...domain.dtypes import DType
from ...domain.units import MIB
from ...ports import Command, Mirror, Program
from ..shared.torch_device import TorchDevice, memory_errors
from ..shared.triton.graphs import GraphProgram, ScopedProgram, Work
from .mirror import MappedMirror

# The driver's share shows only in the device's free memory, which other processes move too.
# It is believed between these bounds.
_LEAST_DRIVER_BYTES = 2 * MIB
_MOST_DRIVER_BYTES = 256 * MIB
_MOST_DRIVER_BYTES_PER_COMMAND = 64 << 10


class CudaDevice(TorchDevice):
    asynchronous = True

    def __init__(
        self, graph_buckets: Sequence[int], mixed_buckets: Sequence[tuple[int, int]] = ()
    ) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device()))
        self._buckets, self._mixed = graph_buckets, mixed_buckets
        self._capture_stream = torch.cuda.Stream()

    def mirror(self, rows: int, columns: int, dtype: DType) -> Mirror:
        return MappedMirror(self.zeros((rows, columns), dtype), self._mark)

    def compile(self, commands: Sequence[Command]) -> Program:
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Work) -> Work:
            graph = torch.cuda.CUDAGraph()
            # Relaxed, so that other threads and the garbage collector may use CUDA meanwhile.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
            return graph.replay

        with memory_errors(), torch.cuda.stream(self._capture_stream):
            if self._buckets:
                torch.cuda.current_blas_handle()  # cuBLAS cannot start during a capture
            program = GraphProgram(commands, self._buckets, capture, self._mixed)
        return ScopedProgram(program, lambda: torch.cuda.device(self.torch_device))

    def measure_graphs(self, commands: Sequence[Command]) -> int:
        """Captures them all, which takes a fraction of a second, and lets them go."""
        reserved, free = self._memory()
        program = self.compile(commands)
        reserved_after, free_after = self._memory()
        del program
        ours = max(0, reserved_after - reserved)
        captured = len(commands) * (len(self._buckets) + len(self._mixed))
        most = _MOST_DRIVER_BYTES + captured * _MOST_DRIVER_BYTES_PER_COMMAND
        return ours + min(max(free - free_after - ours, _LEAST_DRIVER_BYTES), most)

    def _memory(self) -> tuple[int, int]:
        """What torch holds, and what is free."""
        gc.collect()
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()
        try:
            free = torch.cuda.mem_get_info(self.torch_device)[0]
        except RuntimeError:
            free = 0  # the plan has a note of it already
        return torch.cuda.memory_reserved(self.torch_device), free

    def _mark(self) -> Callable[[], None]:
        event: torch.cuda.Event = torch.cuda.current_stream(self.torch_device).record_event()
        return event.synchronize
