"""An opened adapter, and tensors on its device that show any stray read or write."""

from collections.abc import Iterable, Sequence

import pytest
import torch
from torch import Tensor

from ...domain import DType, WeightFormat
from ...ports import Adapter, Command, KernelSettings, Norm, Program, StepShape
from ...ports.tensors import torch_dtype
from ...wiring import open_runtime
from .variants import Variant

EPS32 = torch.finfo(torch.float32).eps
_GUARD_BYTES = 512
_ROW_GAP = 16
# NaN in every float format, so a stray read spoils the result.
_POISON = 0xFF
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare equal where NaNs do not."""
    return tensor.view(_BITS[tensor.element_size()])


def assert_close(
    name: str, found: Tensor, expected: Tensor, tolerance: Tensor | float = 0.0
) -> None:
    __tracebackhide__ = True
    found, expected, allowed = torch.broadcast_tensors(
        found.cpu().double(), expected.double(), torch.as_tensor(tolerance, dtype=torch.float64)
    )
    wrong = ~((found - expected).abs() <= allowed)
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}{list(place)} is {found[place]:.9g}, and should be {expected[place]:.9g} "
            f"within {allowed[place]:.2g}. {int(wrong.sum())} of {wrong.numel()} values are wrong."
        )


class Harness:
    def __init__(self, adapter: Adapter, variant: Variant, threads: int) -> None:
        self.adapter, self.platform, self.variant = adapter, adapter.platform, variant
        activations = DType.FLOAT32 if self.platform.float32_activations else variant.dtype
        graphs = self.platform.graphs_by_default or bool(self.platform.graph_switches)
        self.settings = KernelSettings(
            activation_dtype=activations,
            linear_backend=variant.linear_backend,
            threads=threads,
            graph_buckets=(4, 2, 1) if graphs else (),
            mixed_buckets=((24, 4), (8, 2)) if graphs and self.platform.mixed_graphs else (),
        )
        self.runtime = open_runtime(adapter, self.settings)
        self.weights, self.activations = torch_dtype(variant.dtype), torch_dtype(activations)
        self.eps = torch.finfo(self.activations).eps
        self._random = torch.Generator().manual_seed(0)
        self._fence = self.runtime.device.mirror(1, 1, DType.INT32)
        self._watched: list[Tensor] = []

    def has(self, weights: WeightFormat) -> bool:
        declared = {each.name: each.weight_formats for each in self.platform.linear_backends}
        return weights in declared[self.variant.linear_backend]

    def needs(self, weights: WeightFormat) -> None:
        if not self.has(weights):
            pytest.skip(f"the linear backend does not declare {weights.name}")

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        """Seeded values on the host, by default in the activations' dtype."""
        values = torch.randn(shape, generator=self._random) * scale
        return values.to(dtype or self.activations)

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random) * (high - low) + low

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._random, dtype=torch.int32)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._random)

    def norm(self, width: int) -> Norm:
        # An epsilon large enough that leaving it out shows.
        return Norm(self.put(self.between(0.5, 1.5, width)), 0.25)

    def empty(self, *shape: int, dtype: torch.dtype | None = None, strided: bool = False) -> Tensor:
        """Poison on the device, with guard bytes on both sides and, if `strided`, between rows."""
        dtype = dtype or self.activations
        padded = torch.Size((*shape[:-1], shape[-1] + _ROW_GAP * strided))
        nbytes = padded.numel() * dtype.itemsize
        memory = self.runtime.device.zeros((nbytes + 2 * _GUARD_BYTES,), DType.UINT8)
        self._watched.append(memory.fill_(_POISON))
        return memory[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(padded)[..., : shape[-1]]

    def put(self, values: Tensor, *, strided: bool = False) -> Tensor:
        return self.empty(*values.shape, dtype=values.dtype, strided=strided).copy_(values)

    def ints(self, values: Sequence[int]) -> Tensor:
        return self.put(torch.tensor(values, dtype=torch.int32))

    def wait(self) -> None:
        self._fence.download()()

    def run(
        self, runnable: Command | Program, shape: StepShape, writes: Iterable[Tensor] = ()
    ) -> None:
        """Runs to the end, and fails if any byte outside the views in `writes` has changed."""
        __tracebackhide__ = True
        before = [memory.to("cpu", copy=True) for memory in self._watched]
        runnable.run(shape)
        self.wait()
        views = [view for view in writes if view.numel()]
        for memory, old in zip(self._watched, before, strict=True):
            changes = old ^ memory.cpu()
            for view in views:
                if 0 <= (offset := view.data_ptr() - memory.data_ptr()) < len(memory):
                    elements = changes.view(_BITS[view.element_size()])
                    elements.as_strided(view.shape, view.stride(), offset // view.itemsize).zero_()
            if changes.any():
                raise AssertionError(
                    f"The run wrote where it may not: at byte "
                    f"{int(changes.nonzero()[0]) - _GUARD_BYTES} of a bound tensor of "
                    f"{len(memory) - 2 * _GUARD_BYTES} bytes."
                )
