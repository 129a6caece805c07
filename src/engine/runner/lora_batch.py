"""Bringing a step's adapters into the device's slots, and telling each row its own."""

from collections.abc import Sequence

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk
from ...models.lora.adapter import Factors, Lora, stored_shapes
from ...models.lora.slots import LoraSlots
from ...ports import Device, Program, StepShape
from ...ports.ops.lora import NO_LORA
from ..requests.completion import Completion

_CLEAR = -1


class LoraBatch:
    """The scheduler admits no more adapters than there are slots."""

    def __init__(self, device: Device, plan: Plan, slots: LoraSlots) -> None:
        self._slots = slots
        self._rows = device.mirror(1, plan.limits.tokens, DType.INT32)
        self._rows.host[:] = NO_LORA
        self._rows.upload()
        self.rows = self._rows.tensor[0]
        self.loader = _RankLoader(device, plan, slots) if plan.options.world_size > 1 else None
        # Each slot's digest, or None. The least recently used comes first.
        self._held: dict[int, str | None] = dict.fromkeys(range(plan.options.max_loras))
        self._written: list[tuple[int, int]] = []

    def write(self, chunks: Sequence[Chunk[Completion]], load: Program) -> None:
        """`load` runs `loader` on every rank."""
        wanted = {lora.digest: lora for chunk in chunks if (lora := chunk.sequence.lora)}
        slots = {digest: slot for slot, digest in self._held.items() if digest in wanted}
        for digest, lora in wanted.items():
            if digest not in slots:
                slot = slots[digest] = next(s for s in self._held if self._held[s] not in wanted)
                self._held[slot] = None  # in case it is interrupted
                self._fill(slot, lora, load)
            del self._held[slots[digest]]
            self._held[slots[digest]] = digest
        runs = [
            (slots[sequence.lora.digest] if sequence.lora else NO_LORA, end - start)
            for sequence, start, end, *_ in chunks
        ]
        if runs == self._written:  # as in most steps of decoding
            return
        (rows,), first, self._written = self._rows.host, 0, []
        for slot, count in runs:
            rows[first : first + count] = slot
            first += count
        rows[first:] = NO_LORA
        self._rows.upload()
        self._written = runs

    def _fill(self, slot: int, lora: Lora, load: Program) -> None:
        if self.loader:
            self.loader.send(slot, lora, load)
            return
        self._slots.clear(slot)
        for name, factors in lora.layers.items():
            self._slots.put(slot, name, factors)


class _RankLoader:
    """Rank 0 alone reads an adapter. It sends a layer at a time, and each rank takes its share."""

    def __init__(self, device: Device, plan: Plan, slots: LoraSlots) -> None:
        self._slots, self._shapes = slots, stored_shapes(plan.whole_model)
        self._names = list(self._shapes)
        # The slot, the layer's number and its rank; and then A and B side by side.
        self._header = device.mirror(1, 3, DType.INT32)
        widest = max(map(sum, self._shapes.values()))
        self._values = device.mirror(plan.options.max_lora_rank, widest, DType.FLOAT32)

    def send(self, slot: int, lora: Lora, load: Program) -> None:
        import torch

        self._order(load, slot, _CLEAR, 0)
        for name, factors in lora.layers.items():
            values = torch.cat(factors, 1).float().numpy()
            rank, width = values.shape
            self._values.host[:rank, :width] = values
            self._values.upload(rank, width)
            self._order(load, slot, self._names.index(name), rank)

    def run(self, shape: StepShape) -> None:
        import torch

        slot, number, rank = self._header.host[0].tolist()
        if number == _CLEAR:
            self._slots.clear(slot)
            return
        outputs, inputs = self._shapes[self._names[number]]
        values = torch.from_numpy(self._values.host[:rank, : inputs + outputs])
        self._slots.put(slot, self._names[number], Factors(values[:, :inputs], values[:, inputs:]))

    def _order(self, load: Program, *header: int) -> None:
        self._header.host[0] = header
        self._header.upload()
        load.run(StepShape(0))
