"""Graphs with tensor parallelism, on CPUs whose graphs are closures."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import attrs
import pytest

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.engine.runner import loading
from hexinfer.models.parallel.exchange import SplitCommand
from support.graphs import graphs_adapter
from support.models import random_prompt
from support.ranks import answers, threaded_llm

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 8)]


@pytest.fixture(scope="module")
def expected(tiny_model):
    with LLM(tiny_model) as llm:
        return answers(llm, PROMPTS, GREEDY)


def replays_by_rank(model, expected, stale=None, **options):
    devices = []
    options |= {"max_num_seqs": 4, "adapters": [graphs_adapter(stale, devices)]}
    with threaded_llm(model, 2, **options) as llm:
        for device in devices:
            device.replays = 0
        assert answers(llm, PROMPTS, GREEDY) == expected
    return sorted(device.replays for device in devices)


def test_every_rank_replays_each_decode_step(tiny_model, expected):
    assert replays_by_rank(tiny_model, expected) == [5, 5]


def test_graphs_that_replay_stale_inputs_are_dropped(tiny_model, expected, caplog):
    assert replays_by_rank(tiny_model, expected, "positions") == [0, 0]
    assert "Graphs are off" in caplog.text


def test_one_ranks_finding_drops_the_graphs_of_its_whole_stage(tiny_model, expected, monkeypatch):
    check = loading.replay_differs

    def failing_on_the_last_rank(*given):
        plan = given[-1]
        return check(*given) or (4 if plan.rank and plan.stage.number else None)

    monkeypatch.setattr(loading, "replay_differs", failing_on_the_last_rank)
    replays = replays_by_rank(tiny_model, expected, stages=2)
    assert replays[:2] == [0, 0] and replays[2] == replays[3] > 0


def test_a_rank_that_cannot_capture_says_so_before_the_others_replay(tiny_model):
    adapter = graphs_adapter(None, [])

    def kernels():
        opened = adapter.kernels()
        if threading.current_thread() is not threading.main_thread():
            opened.device.capture = Mock(side_effect=MemoryError)
        return opened

    adapters = [attrs.evolve(adapter, kernels=kernels)]
    with (
        pytest.raises(HexinferError, match=r"On rank 1: .* ran out of memory"),
        threaded_llm(tiny_model, 2, max_num_seqs=4, adapters=adapters),
    ):
        pass


def test_a_split_command_is_capturable_only_if_all_that_it_runs_are():
    queued, on_the_host = SimpleNamespace(capturable=True), SimpleNamespace()
    assert SplitCommand(print, [queued]).capturable
    assert not SplitCommand(print, [queued, on_the_host]).capturable
