"""From the pooled rows to what was asked for. Each sum is over one row, and in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[np.float32]"
Finish = Callable[[Floats], Floats]
# As in torch's normalize, so that zeros stay zeros.
_LEAST_NORM = 1e-12


def embeddings(dimensions: int | None, normalize: bool, rows: Floats) -> Floats:
    kept = rows[:, :dimensions]
    return _unit(kept).astype("float32") if normalize else kept


def cosines(dimensions: int | None, pairs: Sequence[tuple[int, int]], rows: Floats) -> Floats:
    units = _unit(rows[:, :dimensions])
    firsts, seconds = ([pair[side] for pair in pairs] for side in (0, 1))
    found: Floats = (units[firsts] * units[seconds]).sum(1).astype("float32")
    return found


def scores(sigmoid: bool, rows: Floats) -> Floats:
    logits = rows[:, 0].copy()
    if sigmoid:
        logits[:] = [1 / (1 + math.exp(min(-logit, 700))) for logit in logits.tolist()]
    return logits


def _unit(rows: Floats) -> NDArray[np.float64]:
    import numpy as np

    wide = rows.astype(np.float64)
    wide /= np.sqrt(np.square(wide).sum(1, keepdims=True)).clip(min=_LEAST_NORM)
    return wide
