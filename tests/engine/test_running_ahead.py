"""A device that runs a step ahead gives the answers of one that waits, whatever constrains them."""

import threading

import pytest

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.grammar import LLGuidanceCompiler
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.domain import Platform
from hexinfer.engine.requests import grammar_workers
from hexinfer.engine.runner.model_runner import Runner
from hexinfer.ports import Kernels
from support.adapters import FakeAdapter
from support.ahead import CONSTRAINED, LETTERS, SMALL, answers
from support.hybrid import save_hybrid_model
from support.models import random_prompt, save_byte_tokenizer, save_tiny_model


class Ahead(TorchDevice):
    asynchronous = True


def start(model, device, **options):
    adapter = FakeAdapter(Platform(name="fake"), lambda: Kernels(device=device()))
    return LLM(model, adapters=[adapter], **options)


@pytest.fixture
def launches(monkeypatch):
    """For each step, whether it was launched before the one before it was collected."""
    found, launch = [], Runner.launch

    def noting(runner, chunks, before, **keywords):
        found.append(before is not None)
        return launch(runner, chunks, before, **keywords)

    monkeypatch.setattr(Runner, "launch", noting)
    return found


def test_no_setting_stops_a_step_from_running_ahead_or_changes_an_answer(
    tiny_model, launches, monkeypatch
):
    monkeypatch.setattr(grammar_workers, "_PATIENCE", 10)
    with start(tiny_model, TorchDevice) as llm:
        expected = answers(llm, CONSTRAINED)
    launches.clear()
    with start(tiny_model, Ahead, **SMALL) as llm:
        assert answers(llm, CONSTRAINED) == expected
        assert llm.engine.stats().preemptions
    assert launches.count(False) == 1


@pytest.mark.parametrize("kind", ["whole", "windowed", "hybrid"])
def test_a_late_mask_holds_up_no_other_answer_and_changes_none(kind, tmp_path, monkeypatch):
    if kind == "hybrid":
        save_hybrid_model(tmp_path)
    else:
        save_tiny_model(tmp_path, "mistral", sliding_window=8 if kind == "windowed" else None)
        save_byte_tokenizer(tmp_path)
    plain = SamplingParams(seed=1, max_tokens=200, ignore_eos=True)
    go_on, advance = threading.Semaphore(0), LLGuidanceCompiler.advance

    def slowly(*arguments):
        assert go_on.acquire(timeout=60)
        return advance(*arguments)

    with start(tmp_path, Ahead) as llm:
        prompt, engine, tokens = random_prompt(12), llm.engine, []
        [expected] = llm.generate(prompt, LETTERS)[0].outputs
        monkeypatch.setattr(LLGuidanceCompiler, "advance", slowly)
        slow, _ = (engine.add(engine.prepare(prompt, params)) for params in (LETTERS, plain))
        while len(tokens) < len(expected.token_ids):
            deltas = [delta for _ in range(3) for delta in engine.step()]
            assert sum(delta.request_id != slow for delta in deltas) >= 2
            tokens += [t for delta in deltas if delta.request_id == slow for t in delta.token_ids]
            go_on.release()
    assert tokens == expected.token_ids
