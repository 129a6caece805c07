"""The contracts of the sampling op."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ...ports import NO_TOKEN, SampleResults, SampleSettings, StepShape
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles import sample as oracle
from ..oracles.sample import Row

_LISTED = 5
_EDITS = 64
_PENALTIES = dict.fromkeys(range(0, 24, 3), (1.7, 0.0))
_SETTINGS = {
    "greedy": Row(temperature=0),
    "plain": Row(),
    "cold": Row(temperature=0.3),
    "frozen": Row(temperature=1e-6),
    "hot": Row(temperature=5),
    "top_k": Row(top_k=7),
    "top_k_1": Row(top_k=1),
    "top_k_past_the_end": Row(top_k=100_000),
    "top_p": Row(top_p=0.6),
    "top_p_tiny": Row(top_p=1e-6),
    "min_p": Row(min_p=0.1),
    "min_p_1": Row(min_p=1),
    "every_cut": Row(temperature=1.5, min_p=0.02, top_k=12, top_p=0.7),
    "min_p_then_top_p": Row(min_p=0.15, top_p=0.8),
    "penalties": Row(temperature=3, edits=_PENALTIES),
    "biases": Row(edits={5: (2.0, 6.0), 40: (1.0, 5.0), 0: (1.0, -math.inf)}),
    "mask": Row(allowed=(1, 31, 32, 63, 64, 96), top_k=4),
    "greedy_edited_and_masked": Row(
        temperature=0, allowed=range(30, 70), edits={31: (1.0, 50.0), 2: (1.0, 99.0)}
    ),
}


class Sampler:
    """The op, bound once to buffers with a row to spare."""

    def __init__(self, harness: Harness, logits: Tensor, vocabulary: int) -> None:
        self.harness, self.logits, self.vocabulary = harness, logits, vocabulary
        rows = len(logits)
        self.settings = SampleSettings(
            **{name: harness.put(values) for name, values in self._columns([]).items()}
        )
        self.results = SampleResults(
            tokens=harness.empty(rows, dtype=torch.int32),
            logprobs=harness.empty(rows, dtype=torch.float32),
            ranks=harness.empty(rows, dtype=torch.int32),
            top_tokens=harness.empty(rows, _LISTED, dtype=torch.int32),
            top_logprobs=harness.empty(rows, _LISTED, dtype=torch.float32),
        )
        self.command = harness.runtime.sample.bind(
            logits, self.settings, self.results, vocabulary=vocabulary
        )

    @classmethod
    def of(cls, harness: Harness, width: int, vocabulary: int | None = None) -> "Sampler":
        return cls(harness, harness.put(torch.zeros(8, width)), vocabulary or width)

    def set(self, rows: Sequence[Row]) -> None:
        for name, values in self._columns(rows).items():
            getattr(self.settings, name).copy_(values)

    def run(self, logits: Tensor, rows: Sequence[Row]) -> list[int]:
        """`logits` is one row for all, or a row for each."""
        count = len(rows)
        self.logits[:count] = logits
        self.set(rows)
        written = [tensor[:count] for tensor in attrs.astuple(self.results, recurse=False)]
        self.harness.run(self.command, StepShape(count, count, count), written)
        return self.results.tokens[:count].tolist()

    def hold(self, logits: Tensor, row: Row) -> None:
        real = logits[: self.vocabulary].tolist()
        rows = [attrs.evolve(row, uniform=draw) for draw in oracle.telling_draws(real, row)]
        for each, token in zip(rows, self.run(logits, rows), strict=True):
            expected = oracle.acceptable(real, each)
            assert token in expected, f"It sampled {token}, not one of {expected}, with {each}."

    def _columns(self, given: Sequence[Row]) -> dict[str, Tensor]:
        rows = [*given, *[Row(temperature=0)] * (len(self.logits) - len(given))]
        edits = [(token, *edit) for row in rows for token, edit in row.edits.items()]
        tokens, penalties, biases = zip(*edits, *[(0, 1, 0)] * (_EDITS - len(edits)), strict=True)
        counts = [len(row.edits) for row in rows]
        masks = torch.zeros(len(rows), -(-self.logits.shape[1] // 32), dtype=torch.int64)
        for words, row in zip(masks, rows, strict=True):
            for token in row.allowed or ():
                words[token // 32] |= 1 << token % 32

        def fields(*names: str) -> dict[str, Sequence[float]]:
            return {name: [getattr(row, name) for row in rows] for name in names}

        floats = fields("temperature", "top_p", "min_p", "uniform")
        floats |= {"edit_penalties": penalties, "edit_biases": biases}
        ints = fields("top_k", "logprobs", "target") | {
            "masked": [row.allowed is not None for row in rows],
            "edit_starts": [sum(counts[:place]) for place in range(len(rows))],
            "edit_counts": counts,
            "edit_tokens": tokens,
        }
        return {
            "masks": masks.to(torch.int32),
            **{name: torch.tensor(each, dtype=torch.float32) for name, each in floats.items()},
            **{name: torch.tensor(each, dtype=torch.int32) for name, each in ints.items()},
        }


def _logits(harness: Harness, *shape: int) -> Tensor:
    return harness.normal(*shape, dtype=torch.float32, scale=2)


class SampleContract:
    @over(Axis.ONCE, _SETTINGS)
    def test_sample_draws_the_token_that_its_settings_define(
        self, harness: Harness, case: Row
    ) -> None:
        Sampler.of(harness, 97).hold(_logits(harness, 97), case)

    @over(Axis.ONCE, {"1": 1, "33": 33, "9001": 9001})
    def test_sample_takes_any_vocabulary(self, harness: Harness, case: int) -> None:
        sampler = Sampler.of(harness, case)
        for row in (Row(temperature=0), Row(temperature=0.7), Row(top_k=300, top_p=0.9)):
            sampler.hold(_logits(harness, case) + 100, row)

    def test_each_row_has_its_own_logits_and_settings(self, harness: Harness) -> None:
        names = ("biases", "greedy", "mask", "penalties", "top_p", "greedy_edited_and_masked")
        rows, logits = [_SETTINGS[name] for name in names], _logits(harness, len(names), 97)
        sampler = Sampler.of(harness, 97)
        for row, values, token in zip(rows, logits, sampler.run(logits, rows), strict=True):
            assert token in oracle.acceptable(values.tolist(), row), f"{token} with {row}"
        harness.run(sampler.command, StepShape(3, 3, 0))

    def test_ties_at_a_cut_are_kept_and_greedy_takes_the_first(self, harness: Harness) -> None:
        logits, sampler = torch.zeros(70), Sampler.of(harness, 70)
        logits[[9, 41]], logits[[3, 35, 69]] = 5, 4
        for row in (Row(temperature=0), Row(top_k=1), Row(top_k=3), Row(top_p=0.6), Row(min_p=1)):
            sampler.hold(logits, row)

    def test_a_padding_id_is_never_sampled(self, harness: Harness) -> None:
        logits, sampler = _logits(harness, 80), Sampler.of(harness, 80, vocabulary=61)
        logits[61:] = 30
        for row in (Row(temperature=0), Row(), Row(top_k=3), Row(allowed=range(50, 80))):
            sampler.hold(logits, row)

    def test_no_token_comes_of_a_bad_logit_or_an_empty_mask(self, harness: Harness) -> None:
        logits = _logits(harness, 7, 45)
        logits[0, 44], logits[1, 0], logits[2, 20] = math.nan, math.inf, -math.inf
        banned = Row(allowed=[4], edits={4: (1.0, -math.inf)})
        rows = [Row(), Row(temperature=0), Row(), Row(allowed=[]), banned]
        rows += [Row(temperature=0, allowed=[]), Row(allowed=[44])]
        tokens = Sampler.of(harness, 45).run(logits, rows)
        assert tokens == [NO_TOKEN] * 6 + [44], f"It sampled {tokens}."

    def test_the_likeliest_tokens_may_lie_any_distance_apart(self, harness: Harness) -> None:
        logits, sampler = _logits(harness, 17_000), Sampler.of(harness, 17_000)
        # A kernel that strides by a power of two finds several of them in one lane.
        top = [16_391, 7, 9, 8199, 4103]
        logits[top] = torch.tensor([22.0, 21, 21, 21, 20])
        sampler.run(logits, [Row(temperature=0, logprobs=_LISTED)])
        assert_close("top_tokens", sampler.results.top_tokens[0], torch.tensor(top))

    def test_logprobs_and_ranks_are_those_of_the_unedited_logits(self, harness: Harness) -> None:
        logits, sampler = _logits(harness, 5, 140), Sampler.of(harness, 140, vocabulary=131)
        logits[:, 135] = 9  # padding counts towards the total, and is neither ranked nor listed
        logits[1, [100, 7, 64]] = 8
        rows = [
            Row(temperature=0.5, logprobs=_LISTED, edits={3: (1.0, 50.0)}),
            Row(temperature=0, logprobs=4, allowed=[64, 65]),
            Row(logprobs=0, target=77),
            Row(logprobs=2, target=0, allowed=[1]),
            Row(target=130),
        ]
        tokens, results = sampler.run(logits, rows), sampler.results
        assert tokens == [3, 64, 77, 0, 130], f"It gave {tokens}."
        for place, (row, token) in enumerate(zip(rows[:4], tokens, strict=False)):
            exact, values = logits[place].double().log_softmax(0), logits[place, :131].tolist()
            top = sorted(range(131), key=lambda each: -values[each])[: row.logprobs]
            rank = 1 + sum(value > values[token] for value in values)
            assert_close("The rank", results.ranks[place], torch.tensor(rank))
            assert_close("top_tokens", results.top_tokens[place, : len(top)], torch.tensor(top))
            assert_close("The logprob", results.logprobs[place], exact[token], 64 * EPS32)
            listed = results.top_logprobs[place, : len(top)]
            assert_close("top_logprobs", listed, exact[top], 64 * EPS32)
