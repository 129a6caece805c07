"""The settings that an adapter declares, and which of them each test runs over."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TypeVar

import attrs

from ...domain import AttentionBackendSpec, DType, KVDType, Layout

_Test = TypeVar("_Test", bound=Callable[..., None])
_VARIANTS_PER_CASE = 2


class Axis(Enum):
    ONCE = auto()
    DTYPES = auto()
    LINEAR = auto()
    """Each linear backend, in each dtype."""
    INT8 = auto()
    """Each linear backend, in each dtype that the activations take."""
    BACKENDS = auto()
    CACHES = auto()
    """Each attention backend, with each activation dtype, KV dtype and layout."""
    FP8_CACHES = auto()
    LATENT_CACHES = auto()
    """As `CACHES`, for the backends of MLA and sparse MLA."""
    SPARSE_CACHES = auto()
    PACKED_CACHES = auto()
    """As `CACHES`, for TurboQuant's presets."""


@attrs.frozen(kw_only=True)
class Variant:
    dtype: DType
    linear_backend: str
    backend: AttentionBackendSpec
    kv_dtype: KVDType
    layout: Layout

    def label(self, axis: Axis) -> str:
        if axis in (Axis.LINEAR, Axis.INT8):
            return f"{self.linear_backend}-{self.dtype}"
        if axis in (Axis.LATENT_CACHES, Axis.SPARSE_CACHES):  # with one head, layouts are alike
            return f"{self.backend.name}-{self.dtype}-kv_{self.kv_dtype}"
        if axis.name.endswith("CACHES"):
            return f"{self.backend.name}-{self.dtype}-kv_{self.kv_dtype}-{self.layout}"
        return self.backend.name if axis is Axis.BACKENDS else self.dtype.value


@attrs.frozen
class Coverage:
    axis: Axis = Axis.ONCE
    cases: Mapping[str, object] | None = None
    spread: bool = False


def over(
    axis: Axis, cases: Mapping[str, object] | None = None, *, spread: bool = False
) -> Callable[[_Test], _Test]:
    """Runs a test on each variant along `axis`, and with each of `cases` as its `case`.

    With `spread`, each case takes only a few of each backend's variants, in rotation.
    """

    def mark(test: _Test) -> _Test:
        vars(test)["coverage"] = Coverage(axis, cases, spread)
        return test

    return mark


def share(variants: Sequence[Variant], turn: int) -> list[Variant]:
    """A few variants of each backend. Successive turns go through them all."""
    groups: dict[tuple[str, str], list[Variant]] = {}
    for variant in variants:
        groups.setdefault((variant.linear_backend, variant.backend.name), []).append(variant)
    chosen = []
    for group in groups.values():
        # A stride coprime to the count changes dtype and layout together, and repeats none.
        stride = next(step for step in range(5, 6 + len(group)) if math.gcd(step, len(group)) == 1)
        # TurboQuant's kernels are the slowest to compile or interpret, and have more cases.
        count = 1 if group[0].kv_dtype.is_turboquant else _VARIANTS_PER_CASE
        places = range(turn * count, turn * count + min(count, len(group)))
        chosen += [group[place * stride % len(group)] for place in places]
    return chosen
