"""The contracts of the declaration, the device and its programs."""

from collections.abc import Sequence

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import AttentionSpec, DType
from ...ports import Command, GraphMeter, StepShape
from ...ports.tensors import torch_dtype
from ..harness.harness import Harness, assert_close, bits
from ..harness.paged import Paged, Span
from ..harness.variants import Axis, over
from .attention import rope_table
from .linear import float_weight
from .sample import Sampler

_HIDDEN, _VOCABULARY = 48, 50
_LENGTHS = (20, 9, 5)
# Prompts, then decodes of three sizes, with a mixed step between them.
_STEPS = (
    (Span(15, 15), Span(4, 4), Span(2, 2)),
    (Span(16, 1), Span(5, 1), Span(3, 1)),
    (Span(17, 1), Span(8, 3)),
    (Span(18, 1), Span(9, 1), Span(4, 1)),
    (Span(19, 1),),
)


@attrs.define
class _Doubling:
    """Another adapter's command. It needs the host, so no graph can stand in for it."""

    tensor: Tensor
    runs: int = 0

    def run(self, shape: StepShape) -> None:
        self.runs += 1
        self.tensor[: shape.tokens] *= 2


class _Model:
    """One decoder layer, with every op."""

    def __init__(self, harness: Harness) -> None:
        self.harness, runtime = harness, harness.runtime
        self.paged = paged = Paged(harness, AttentionSpec(4, 2, 16), _LENGTHS)
        self.tokens, self.selected = harness.ints([0] * paged.rows), harness.ints([0] * 5)
        widths = (_HIDDEN, paged.qkv_width, paged.query_width, 40)
        self.buffers = [harness.put(harness.normal(paged.rows, width)) for width in widths]
        self.logits = harness.put(torch.zeros(5, _VOCABULARY))
        self._table = harness.put(harness.normal(_VOCABULARY, _HIDDEN, dtype=harness.weights))
        self._rope, self._norm = harness.put(rope_table(harness, 20, 16)), harness.norm(_HIDDEN)
        sizes = (widths[1], _HIDDEN), (_HIDDEN, widths[2]), (_HIDDEN, 40), (_VOCABULARY, _HIDDEN)
        self._linears = [runtime.linear.pack([float_weight(harness, *size)]) for size in sizes]
        gate, up = (float_weight(harness, 40, _HIDDEN) for _ in range(2))
        self._gated = runtime.gated_linear.pack(gate, up)

    def bind(self) -> list[Command]:
        runtime, paged, norm = self.harness.runtime, self.paged, self._norm
        (x, qkv, attended, inner), linear = self.buffers, runtime.linear
        project, merge, down, head = self._linears
        where = (paged.spec, paged.batch, paged.cache)
        return [
            runtime.embed.bind(self.tokens, self._table, x),
            linear.bind(x, project, qkv, norm=norm),
            paged.backend.store(qkv, *where, rope=self._rope),
            paged.backend.attend(qkv[:, : paged.query_width], *where, attended),
            linear.bind(attended, merge, x, residual=x),
            runtime.gated_linear.bind(x, self._gated, inner, norm=norm),
            linear.bind(inner, down, x, residual=x),
            linear.bind(x, head, self.logits, norm=norm, rows=self.selected),
        ]

    def step(self, spans: Sequence[Span]) -> StepShape:
        self.tokens.copy_(self.harness.integers(0, _VOCABULARY, len(self.tokens)))
        ends = torch.tensor([span.queries for span in spans]).cumsum(0) - 1
        self.selected.zero_()[: len(spans)] = ends
        return self.paged.step(spans)._replace(samples=len(spans))


class DeviceContract:
    def test_the_probed_facts_agree_with_the_device(self, harness: Harness) -> None:
        facts, device = harness.adapter.probe(), harness.runtime.device
        assert facts.name and facts.total_memory > 0 and facts.cores > 0, f"It probed {facts}."
        assert isinstance(device, GraphMeter) or not facts.measures_graph_memory, (
            "The facts say measures_graph_memory, and the device has no measure_graphs."
        )
        assert device.torch_device.type == "cpu" or not harness.platform.host_memory

    def test_zeros_are_dense_zeroed_and_on_the_device(self, harness: Harness) -> None:
        device = harness.runtime.device
        for dtype in DType:
            for shape in ((3, 5), (3, 150, 151)):
                tensor = device.zeros(shape, dtype)
                assert (tuple(tensor.shape), tensor.dtype) == (shape, torch_dtype(dtype))
                assert tensor.device.type == device.torch_device.type and tensor.is_contiguous()
                assert not bits(tensor).any(), f"A new {dtype} tensor is not zero."

    def test_running_out_of_memory_raises_memory_error(self, harness: Harness) -> None:
        with pytest.raises(MemoryError):
            harness.runtime.device.zeros((1 << 30, 1 << 28), DType.UINT8)

    @over(Axis.ONCE, {"int32": DType.INT32, "float32": DType.FLOAT32})
    def test_a_mirror_carries_values_both_ways(self, harness: Harness, case: DType) -> None:
        mirror, values = harness.runtime.device.mirror(3, 4, case), torch.arange(12).view(3, 4)
        assert not mirror.host.any() and not mirror.download()().any(), "It starts with values."
        mirror.host[:] = values.numpy()
        mirror.upload()
        first = mirror.download()
        mirror.host[:2, :3] = 50
        mirror.upload(2, 3)
        second = mirror.download()
        assert_close("The first download", torch.tensor(first()), values)
        values[:2, :3] = 50
        assert_close("The second download", torch.tensor(second()), values)
        assert_close("The tensor", mirror.tensor, values)

    def test_queued_transfers_keep_their_own_values(self, harness: Harness) -> None:
        mirror, downloads = harness.runtime.device.mirror(3, 2000, DType.INT32), []
        for turn in range(12):
            mirror.host[:, :-1] = turn
            mirror.upload(columns=1999)
            downloads.append(mirror.download())
        for turn, download in enumerate(downloads):
            expected = torch.tensor([turn] * 1999 + [0]).expand(3, -1)
            assert_close(f"Download {turn}", torch.tensor(download()), expected)

    @over(Axis.CACHES, spread=True)
    def test_replay_with_changed_inputs_equals_a_fresh_bind(self, harness: Harness) -> None:
        model = _Model(harness)
        sampler, planes = (
            Sampler(harness, model.logits, _VOCABULARY),
            model.paged.cache.planes.values(),
        )
        program = harness.runtime.device.compile([*model.bind(), sampler.command])
        # A program may round the shape up, and so write any row and choose other kernels.
        writes = [*model.buffers, model.logits, *planes]
        writes += attrs.astuple(sampler.results, recurse=False)
        tolerance = 0 if harness.platform.host_memory else 16 * harness.eps + 1e-5
        for steps in (_STEPS, _STEPS[:2]):
            model.paged.shuffle()
            for spans in steps:
                shape = model.step(spans)
                harness.run(program, shape, writes)
                replayed = model.logits[: shape.samples].to("cpu", copy=True)
                assert_close("tokens", sampler.results.tokens[: shape.samples], replayed.argmax(1))
                for command in model.bind():
                    command.run(shape)
                harness.wait()
                assert_close("logits", replayed, model.logits[: shape.samples].cpu(), tolerance)
        harness.run(program, model.step(()))

    def test_a_program_runs_any_adapters_commands_in_order(self, harness: Harness) -> None:
        table, tokens = harness.normal(9, 16, dtype=harness.weights), harness.ints([0] * 24)
        first, second = harness.put(harness.normal(24, 16)), harness.put(harness.normal(24, 16))
        doubling, embed = _Doubling(first), harness.runtime.embed
        commands = [
            embed.bind(tokens, harness.put(table), first),
            doubling,
            embed.bind(harness.ints([1] + [0] * 23), first, second),
        ]
        program = harness.runtime.device.compile(commands)
        for ids in ([3, 8], [5, 1]):
            tokens[:2], runs = torch.tensor(ids), doubling.runs
            harness.run(program, StepShape(2, 2, 2), [first, second])
            assert_close("out", second[:2], 2 * table[ids[::-1]])
            assert doubling.runs > runs, "The program did not run the other adapter's command."
