"""The contract of a family: it computes what transformers does, whatever its config says."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import attrs
import pytest
import torch
from torch import Tensor

from ..adapters.io.progress import no_progress
from ..adapters.shared.native import NativeAdapter, native_platform, usable_isas
from ..domain import EngineOptions, HexinferError, RequestOutput, SamplingParams
from ..domain.requests.outputs import join_deltas
from ..engine import Engine
from ..models import ArchitectureReader
from ..ports import Adapter, ModelSource
from ..wiring import build_engine
from .harness.config_changes import config_changes
from .oracles.transformers import Json, TinyModel, tiny_config

_TOLERANCE = 1e-3
# Past the window, several blocks, and one segment of a CPU's attention.
_PROMPT = random.Random(0).choices(range(256), k=150)
_SHORT_PROMPT = _PROMPT[:30]
_NEW_TOKENS = 8
# Whether these change anything depends on which of its attention kernels transformers takes.
_NOT_CAUSAL = {"is_causal", "use_bidirectional_attention"}


class FamilyContract:
    """Subclass it under a name that starts with `Test`, and set `model_type`.

    transformers builds the model. It is tiny, with a window that is shorter than the prompt.
    """

    model_type: ClassVar[str]
    settings: ClassVar[Json] = {}
    """Changes to the tiny config. Give each of the family's own factors a value that shows."""
    architectures: ClassVar[Mapping[str, ArchitectureReader]] = {}
    """As for `build_engine`, for a family that has no entry point."""
    device: ClassVar[str] = "cpu"

    @classmethod
    def tiny_model(cls, folder: Path) -> TinyModel:
        named = {"architectures": list(cls.architectures)} if cls.architectures else {}
        return TinyModel(tiny_config(cls.model_type, {**named, **cls.settings}), folder)

    def test_a_saved_checkpoint_gives_transformers_logprobs_and_tokens(
        self, tmp_path: Path, caplog: pytest.LogCaptureFixture
    ) -> None:
        model = self.tiny_model(tmp_path)
        with self._engine(model.save(tmp_path), max_num_batched_tokens=64) as engine:
            result = _generate(engine, _PROMPT, _NEW_TOKENS)
        answer = result.outputs[0].token_ids
        expected = model.logprobs([*_PROMPT, *answer[:-1]])
        assert _distance(result, expected) <= _TOLERANCE
        assert answer == expected[len(_PROMPT) - 1 :].argmax(-1).tolist()
        assert "does not use" not in caplog.text

    def test_w8a8_at_load_stays_near_the_floats(self, tmp_path: Path) -> None:
        model = self.tiny_model(tmp_path)
        with self._engine(model, quantization="w8a8") as engine:
            result = _generate(engine, _PROMPT, 1)
        expected = model.logprobs(_PROMPT)
        errors = _errors(result, expected)
        assert 0 < errors.median() < 0.1 * expected.std()

    @pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "w8a8"}], ids=str)
    def test_the_batch_the_chunk_and_the_isa_change_no_bit(
        self, tmp_path: Path, options: Mapping[str, object]
    ) -> None:
        model = self.tiny_model(tmp_path)

        def scores(isa: str, others: Sequence[Sequence[int]] = (), **more: object) -> object:
            adapter = NativeAdapter(native_platform("cpu", 0, onednn=False), isa=isa)
            with self._engine(model, [adapter], device="auto", **options, **more) as engine:
                if (borrowed := engine.plan.decisions["reference_ops"].value) != "none":
                    pytest.skip(f"torch runs {borrowed}")
                result = _generate(engine, _PROMPT, _NEW_TOKENS, others)
            return result.prompt_logprobs, result.outputs[0].logprobs

        fastest, *slower = usable_isas()
        alone = scores(fastest, threads=1)
        others = [_PROMPT[start : 3 * start] for start in range(1, 12)]
        assert scores(fastest, others, max_num_batched_tokens=13, threads=3) == alone
        for isa in slower:
            assert scores(isa) == alone, f"The {isa} kernels give other bits."

    def test_each_setting_is_honoured_or_refused_by_name(self, tmp_path: Path) -> None:
        """And one that transformers ignores is not refused."""
        model = self.tiny_model(tmp_path)
        before, faults, tried, passed_over = model.logprobs(_SHORT_PROMPT), [], 0, 0
        for names, config, what in config_changes(model.config()):
            try:
                model = TinyModel(config, tmp_path)
                expected = model.logprobs(_SHORT_PROMPT)
            except Exception:  # transformers has no answer for it
                passed_over += 1
                continue
            tried += 1
            try:
                with self._engine(model, threads=1) as engine:
                    distance = _distance(_generate(engine, _SHORT_PROMPT, 1), expected)
            except HexinferError as refusal:
                if expected.equal(before) and not _NOT_CAUSAL.intersection(names):
                    faults.append(f"{what} changes nothing, and is refused: {refusal}")
                elif not any(name in str(refusal) for name in names):
                    faults.append(f"{what} is not refused by name: {refusal}")
            else:
                if not distance <= _TOLERANCE:
                    faults.append(f"{what} is {distance:.2g} nats off")
        assert tried > passed_over, "transformers refused most changes."
        assert not faults, "\n".join(faults)

    @contextlib.contextmanager
    def _engine(
        self,
        model: ModelSource | Path,
        adapters: Sequence[Adapter] | None = None,
        **options: object,
    ) -> Iterator[Engine]:
        plain = {
            "device": self.device,
            "dtype": "float32",
            "max_num_seqs": 16,
            "max_model_len": 192,
        }
        with build_engine(
            model,
            EngineOptions.from_keywords(plain | options),
            adapters=adapters,
            architectures=self.architectures,
            progress=no_progress,
        ) as engine:
            yield engine


def _generate(
    engine: Engine, prompt: Sequence[int], tokens: int, others: Sequence[Sequence[int]] = ()
) -> RequestOutput:
    """The prompt's result, queued behind the others."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    for other in others:
        engine.add(engine.prepare({"prompt_token_ids": other}, params))
    scored = attrs.evolve(params, logprobs=3, prompt_logprobs=3)
    wanted, deltas = engine.add(engine.prepare({"prompt_token_ids": prompt}, scored)), []
    while engine.unfinished:
        deltas += [delta for delta in engine.step() if delta.request_id == wanted]
    return join_deltas(deltas, None, prompt)


def _errors(result: RequestOutput, expected: Tensor) -> Tensor:
    steps = [*(result.prompt_logprobs or ())[1:], *(result.outputs[0].logprobs or ())]
    rows = zip(steps, expected.tolist(), strict=True)
    return torch.tensor(
        [
            abs(found.logprob - row[token])
            for step, row in rows
            for token, found in (step or {}).items()
        ]
    )


def _distance(result: RequestOutput, expected: Tensor) -> float:
    return float(_errors(result, expected).max())
