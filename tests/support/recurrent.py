"""Steps of the recurrent ops at any size, for the interpreter, a GPU and the compiler."""

from functools import partial

import torch

from hexinfer.domain.model.recurrent import ConvSpec, ScanSpec
from hexinfer.ports import StepShape
from hexinfer.ports.ops.recurrent import (
    CAUSAL_CONV,
    DELTA_RULE,
    MAMBA_SCAN,
    ConvWeights,
    Decay,
    ScanInputs,
)
from hexinfer.ports.ops.state import StateBatch
from hexinfer.testing.oracles import recurrent as oracle
from support.triton_ops import relative_error

QWEN3_5 = {
    CAUSAL_CONV: ConvSpec(channels=8192, taps=4, silu=True),
    DELTA_RULE: ScanSpec(heads=32, key_heads=16, key_size=128, value_size=128),
}
NEMOTRON_H = ScanSpec(heads=128, key_heads=8, key_size=128, value_size=64)


class RecurrentWorkload:
    """Each run is its length and the rows that leave a snapshot. It ends in its own source.

    A slot is one block, after `unused` others.
    """

    def __init__(self, runtime, op, spec, runs, dtype, unused=0):
        torch.manual_seed(0)
        where, state = runtime.device.torch_device, spec.state
        draw, ints = partial(torch.randn, device=where), partial(torch.tensor, dtype=torch.int32)
        self.counts = [count for count, _ in runs]
        self.shape, slots = StepShape(sum(self.counts), len(runs)), len(runs)
        targets = [[-1] * (count - 1) + [source] for source, count in enumerate(self.counts)]
        for rows, (_, snapshots) in zip(targets, runs, strict=True):
            for row in snapshots:
                rows[row], slots = slots, slots + 1
        self.targets, self.unused = targets, unused
        pool = torch.empty(unused + slots, state.pieces * state.piece_size, device=where)
        self.before = pool[unused:].normal_().to("cpu", torch.float64)
        batch = {
            "tables": ints([[unused + slot] for slot in range(slots)]),
            "places": ints([[0, piece * state.piece_size] for piece in range(state.pieces)]),
            "query_starts": ints([sum(self.counts[:index]) for index in range(len(runs))]),
            "query_counts": ints(self.counts),
            "sources": ints(range(len(runs))),
            "targets": ints([slot for rows in targets for slot in rows]),
        }
        self.batch = StateBatch(pool=pool, **{k: v.to(where) for k, v in batch.items()})

        if op == CAUSAL_CONV:
            self.inputs = [draw(self.shape.tokens, spec.channels).to(dtype)]
            self.out = torch.zeros_like(self.inputs[0])
            weights = ConvWeights(draw(spec.taps, spec.channels))
            self.command = runtime[op].bind(self.inputs[0], spec, weights, self.batch, self.out)
            self._expect = partial(oracle.causal_conv, spec, weights)
            return
        widths = [spec.key_width, spec.key_width, spec.value_width, spec.heads, spec.heads]
        # With a common offset the keys are much alike, which is hard on the triangular solve.
        *self.inputs, beta = (draw(self.shape.tokens, sum(widths)) + 1).to(dtype).split(widths, 1)
        self.out = self.inputs[2].new_zeros(self.inputs[2].shape)
        decay = Decay(-torch.logspace(-3, 3, spec.heads, device=where), draw(spec.heads))
        own, scan = beta if op == DELTA_RULE else draw(spec.heads), ScanInputs(*self.inputs)
        self.command = runtime[op].bind(scan, own, spec, decay, self.batch, self.out)
        if op == MAMBA_SCAN:
            self._expect = partial(oracle.mamba_scan, spec, decay, own)
        else:
            self.inputs.append(beta)
            self._expect = partial(oracle.delta_rule, spec, decay)

    def worst_error(self):
        """Runs the step. Of any sequence's output and any state written, against float64."""
        self.command.run(self.shape)
        errors, after = [], self.batch.pool[self.unused :].cpu()
        parts = (each.cpu().double().split(self.counts) for each in (self.out, *self.inputs))
        for source, (found, *inputs) in enumerate(zip(*parts, strict=True)):
            results, states = self._expect(self.before[source], *inputs)
            errors.append(relative_error(found, results))
            kept = [(row, slot) for row, slot in enumerate(self.targets[source]) if slot >= 0]
            errors += [relative_error(after[slot], states[row].flatten()) for row, slot in kept]
        return float(torch.tensor(errors).max())  # unlike max(), it keeps a NaN
