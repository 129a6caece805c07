"""What the recurrent ops hand to csrc/cpu/ops/named."""

import attrs
from torch import Tensor

from ....domain.model.recurrent import ScanSpec
from ....ports.ops.recurrent import Decay, ScanInputs
from ....ports.ops.state import StateBatch


def state_tensors(batch: StateBatch) -> dict[str, Tensor]:
    return attrs.asdict(batch, recurse=False)


def scan_tensors(inputs: ScanInputs, decay: Decay, batch: StateBatch) -> dict[str, Tensor]:
    rows = attrs.asdict(inputs, recurse=False)
    return rows | state_tensors(batch) | {"rate": decay.rate, "bias": decay.bias}


def scan_numbers(spec: ScanSpec, decay: Decay) -> dict[str, float]:
    return attrs.asdict(spec) | {"least_step": decay.limits[0], "most_step": decay.limits[1]}
