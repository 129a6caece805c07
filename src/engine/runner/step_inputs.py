"""The fixed buffers that tell a program which tokens to run, and where their cache is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from ...domain.dtypes import DType
from ...domain.model.vision import Bidirectional
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk, S
from ...ports import AttentionBatch, Command, Device
from ...ports.ops.state import StateBatch
from ..requests.completion import Completion
from ..requests.prompt_embeds import PutEmbeddings
from .block_tables import GroupTables, OneTable
from .image_inputs import MultiAxisPositions, image_rows
from .state_inputs import StateInputs

if TYPE_CHECKING:
    from torch import Tensor

_KNOWN = -1
# A token, its position, its slot, and the row of the previous step that is sampling it.
# With windows or state, the slots are those of `GroupTables`.
_PADDING = (0, 0, -1, _KNOWN)


class StepInputs:
    def __init__(self, device: Device, plan: Plan, state_pool: Tensor | None = None) -> None:
        limits = plan.limits
        self._block_size = plan.block_size
        # Each upload stalls a GPU's queue, so the tokens and the sequences go in one.
        width = max(limits.tokens, limits.sequences)
        self._mirror = device.mirror(len(_PADDING) + 3, width, DType.INT32)
        tokens, sequences = np.s_[: len(_PADDING), : limits.tokens], np.s_[-3:, : limits.sequences]
        self._tokens = self._mirror.host[tokens]
        self._tables = (GroupTables if plan.cache_groups.bundled else OneTable)(device, plan)
        self._positions = self._tokens[1]
        self._by_token = self._tokens.T
        self._by_sequence = self._mirror.host[sequences].T
        self._by_token[:] = _PADDING
        self._mirror.upload()
        self._used = (0, 0)
        bidirectional = plan.model.prefix_lm or plan.options.enable_prompt_embeds
        self._vision = vision = plan.model.vision
        # Each token's horizon, whether its embedding is given, and its horizon but for images.
        self._extras = self._embeds = None
        if bidirectional or vision:
            self._extras = device.mirror(3, limits.tokens, DType.INT32)
        if plan.options.enable_prompt_embeds or vision:
            self._embeds = device.mirror(limits.tokens, plan.model.hidden_size, DType.FLOAT32)
        self._long_rope_after = plan.long_rope_after
        self._rope_rows = (
            device.mirror(1, limits.tokens, DType.INT32) if plan.long_rope_after else None
        )

        self.tokens, positions, slots, self._sources = self._mirror.tensor[tokens]
        self.rope_rows = self._rope_rows.tensor[0] if self._rope_rows else positions
        self._axes = self.axis_positions = None
        if vision and vision.rope_axes:
            self._axes = MultiAxisPositions(device, limits.tokens)
            self.rope_rows, self.axis_positions = self._axes.rope_rows, self._axes.positions
        starts, counts, lengths = self._mirror.tensor[sequences]
        batches = [
            AttentionBatch(
                positions=positions,
                slots=group_slots,
                query_starts=starts,
                query_counts=counts,
                lengths=lengths,
                block_tables=tables,
                horizons=self._extras.tensor[0] if self._extras and bidirectional else None,
            )
            for group_slots, tables in self._tables.by_group(slots)
        ]
        self.batches = [batches[group] for group in plan.cache_groups.group_of]
        if self._extras and vision and vision.bidirectional is Bidirectional.WINDOWED:
            own = self._extras.tensor[2] if plan.options.enable_prompt_embeds else None
            for layer, spec in enumerate(plan.model.attention):
                if not spec.window:
                    self.batches[layer] = attrs.evolve(self.batches[layer], horizons=own)
        self._states: StateInputs | None = None
        self.states: Sequence[StateBatch] = ()
        if state_pool is not None:
            self._states = StateInputs(device, plan)
            self.states = self._states.batches(state_pool, starts, counts)

    def put_embeddings(self, out: Tensor) -> list[Command]:
        if self._embeds is None or self._extras is None:
            return []
        return [PutEmbeddings(self._embeds.tensor, self._extras.tensor[1], out)]

    def write(self, chunks: Sequence[Chunk[S]], in_flight: Mapping[S, int], sampled: Tensor) -> int:
        """Returns the number of tokens. Those in flight come from `sampled`, on the device."""
        size, row = self._block_size, 0
        ranges = []
        for chunk in chunks:
            completion, start, end, _, draft = chunk
            if end - start > 1:
                self._write_run(row, chunk)
            else:
                known, blocks = draft or completion.tokens[start:end], completion.blocks
                slot = blocks[start // size] * size + start % size if blocks else -1
                token, source = (known[0], _KNOWN) if known else (0, in_flight[completion])
                self._by_token[row] = (token, start, slot, source)
            ranges.append((row, end - start, end))
            row += end - start
        used_tokens, used_sequences = self._used
        # If Ctrl-C cuts in, the device may have either step's rows.
        self._used = (max(row, used_tokens), max(len(ranges), used_sequences))
        self._by_sequence[: len(ranges)] = ranges
        if used_tokens > row or used_sequences > len(ranges):
            self._by_token[row:used_tokens] = _PADDING
            self._by_sequence[len(ranges) : used_sequences] = 0
        self._write_extras(chunks)
        self._mirror.upload(columns=self._used[0])
        self._used = (row, len(ranges))
        self._tables.write(chunks, self._positions[:row])
        if self._states:
            self._states.write(chunks)
        if self._axes:
            self._axes.write(chunks, self._positions)
        self._write_rope_rows(chunks)
        if in_flight:
            self._take_sampled(row, sampled)
        return row

    def _take_sampled(self, rows: int, sampled: Tensor) -> None:
        import torch

        # A failed row holds no token. Its answer ends, but this step must still be valid.
        tokens, sources = self.tokens[:rows], self._sources[:rows]
        if self._tokens[3, :rows].tolist() == list(range(rows)):
            torch.clamp(sampled[:rows], min=0, out=tokens)  # steady decoding, in one launch
        else:
            torch.where(sources == _KNOWN, tokens, sampled.clamp(min=0)[sources], out=tokens)

    def _write_run(self, row: int, chunk: Chunk[S]) -> None:
        (completion, start, end, _, draft), size = chunk, self._block_size
        positions = np.arange(start, end)
        run = self._tokens[:, row : row + end - start]
        run[0] = [*completion.tokens[start:end], *draft]
        run[1] = positions
        if blocks := completion.blocks[start // size : -(-end // size)]:
            entries, offsets = np.divmod(positions - start // size * size, size)
            run[2] = np.array(blocks)[entries] * size + offsets
        run[3] = _KNOWN

    def _write_extras(self, chunks: Sequence[Chunk[S]]) -> None:
        if self._extras is None:
            return
        (horizons, given, but_images), row = self._extras.host, 0
        horizons[:], given[:] = self._positions, 0
        embedded_rows = 0
        for completion, start, end, *_ in chunks:
            for first, last in completion.ranges if end - start > 1 else ():
                if first < end and start < last:
                    horizons[row + max(first - start, 0) : row + last - start] = last - 1
            embeds = completion.embeds if isinstance(completion, Completion) else None
            if self._embeds and embeds and start < len(embeds.rows):
                embedded_rows = row + min(end, len(embeds.rows)) - start
                self._embeds.host[row:embedded_rows] = embeds.rows[start:end]
                given[row:embedded_rows] = embeds.given[start:end]
            row += end - start
        but_images[:] = horizons
        if self._embeds and self._vision:
            for rows, embeddings in image_rows(chunks):
                self._embeds.host[rows], given[rows] = embeddings, 1
                self._tokens[0, rows] = self._vision.filler_token
                but_images[rows] = self._positions[rows]
                embedded_rows = max(embedded_rows, int(rows[-1]) + 1)
        self._extras.upload()
        if self._embeds and embedded_rows:
            self._embeds.upload(rows=embedded_rows)

    def _write_rope_rows(self, chunks: Sequence[Chunk[S]]) -> None:
        """A long sequence's rows follow those of the short ones, as `Rope.table` has them."""
        if self._rope_rows is None or self._long_rope_after is None:
            return
        (rope_rows,), row = self._rope_rows.host, 0
        rope_rows[:] = self._positions
        for sequence, start, end, *_ in chunks:
            rope_rows[row : row + end - start] += self._long_rope_after * sequence.long_rope
            row += end - start
        self._rope_rows.upload()
