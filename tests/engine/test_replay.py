"""Graph programs and the start-up check, on a CPU whose graphs are closures."""

import logging

import attrs
import pytest

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.shared.triton.graphs import GraphProgram
from hexinfer.domain import Platform
from hexinfer.ports import Kernels, StepShape
from hexinfer.wiring import build_engine, plan_model
from support.adapters import FakeAdapter
from support.graphs import Graphs
from support.hybrid import room_for, save_hybrid_model
from support.kv_transfer import run
from support.models import oracle_logprobs, random_prompt
from support.windows import assert_scores_follow_transformers, one_context, save_windowed_model


@attrs.define
class Noting:
    name: str
    log: list
    capturable: bool = True

    def run(self, shape):
        self.log.append((self.name, shape))


@pytest.mark.parametrize(
    ("shape", "bucket"),
    [
        ((3, 3, 3), 4),
        ((4, 4, 4), 4),
        ((1, 1, 0), 1),
        ((1, 1, 2), 4),
        ((5, 5, 5), None),
        ((3, 2, 2), None),
        ((0, 0, 0), None),
    ],
)
def test_only_a_decode_step_rounds_up_to_a_bucket(shape, bucket):
    log = []
    GraphProgram([Noting("a", log)], (4, 1), lambda work: work).run(StepShape(*shape))
    assert log == [("a", (bucket,) * 3 if bucket else shape)]


@pytest.mark.parametrize(
    ("shape", "bucket"),
    [
        ((3, 2, 2), (16, 2, 2)),
        ((16, 1, 3), (16, 8, 8)),
        ((17, 3, 0), (32, 8, 8)),
        ((2, 2, 2), (4, 4, 4)),
        ((33, 1, 1), None),
        ((20, 1, 19), None),
    ],
)
def test_a_step_with_a_prompt_rounds_up_to_the_smallest_mixed_bucket(shape, bucket):
    log, mixed = [], ((32, 8), (16, 8), (16, 2))
    GraphProgram([Noting("a", log)], (4,), lambda work: work, mixed).run(StepShape(*shape))
    assert log == [("a", bucket or shape)]


def test_a_host_command_runs_between_two_graphs():
    log = []

    def capture(work):
        return lambda: (log.append(("graph",)), work())

    commands = [Noting("a", log), Noting("b", log), Noting("host", log, False), Noting("c", log)]
    GraphProgram(commands, (1,), capture).run(StepShape(1, 1, 1))
    assert [entry[0] for entry in log] == ["graph", "a", "b", "host", "graph", "c"]


def start(model, stale, mixed=False, **options):
    device = Graphs(stale)
    kernels = Kernels(device=device, attention={"reference": device})
    platform = Platform(name="graphs", graphs_by_default=True, mixed_graphs=mixed)
    adapter = FakeAdapter(platform, lambda: kernels)
    device.mixed = plan_model(
        model, EngineOptions(max_num_seqs=4), adapters=[adapter]
    ).mixed_buckets
    engine = build_engine(model, EngineOptions(max_num_seqs=4, **options), adapters=[adapter])
    device.replays = 0
    return engine, device


def assert_follows_transformers(engine, model):
    prompts = [random_prompt(14 + n, seed=n)["prompt_token_ids"] for n in range(3)]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    texts = {engine.add(engine.prepare({"prompt_token_ids": p}, params)): [*p] for p in prompts}
    while engine.unfinished:
        for delta in engine.step():
            texts[delta.request_id] += delta.token_ids
    for ids in texts.values():
        real = oracle_logprobs(model, ids)[-7:-1, : engine.tokenizer.vocabulary]
        assert ids[-6:] == real.argmax(1).tolist()


@pytest.mark.parametrize("mixed", [False, True])
def test_sound_graphs_are_kept_and_used(tiny_model, mixed):
    engine, device = start(tiny_model, stale=None, mixed=mixed)
    assert engine.plan.graphs and not engine.plan.notes
    assert_follows_transformers(engine, tiny_model)
    assert device.replays == 5 + mixed


def test_drafts_replay_as_decode_rows_on_a_device_that_runs_ahead(tiny_model):
    params = SamplingParams(temperature=0, max_tokens=50, allowed_token_ids=[5, 6])
    answers = []
    for config in (None, {"num_speculative_tokens": 3}):
        engine, device = start(tiny_model, stale=None, speculative_config=config)
        engine.add(engine.prepare(random_prompt(9), params))
        answers.append([])
        while engine.unfinished:
            answers[-1] += [token for delta in engine.step() for token in delta.token_ids]
    accepted = engine.stats().accepted_tokens
    assert answers[0] == answers[1]
    assert accepted and device.replays == 49 - accepted


def test_graphs_and_drafts_run_while_windows_free_their_blocks(tmp_path):
    model = save_windowed_model(tmp_path)
    options = {"block_size": 4, "max_model_len": 80, "max_num_batched_tokens": 8}
    options |= {"kv_cache_memory_bytes": one_context(model, dtype="float32", **options)}
    engine, device = start(model, None, speculative_config={"num_speculative_tokens": 3}, **options)
    ids = random_prompt(50)["prompt_token_ids"]
    params = SamplingParams(temperature=0, max_tokens=30, allowed_token_ids=[5, 6], logprobs=0)
    [answer] = run(engine, engine.prepare({"prompt_token_ids": ids}, params)).outputs
    assert engine.plan.graphs and device.replays and engine.stats().accepted_tokens
    assert_scores_follow_transformers(model, ids, answer)
    assert not start(model, "block_tables", **options)[0].plan.graphs


def test_graphs_replay_snapshots_and_drafts_of_recurrent_state(tmp_path):
    model = save_hybrid_model(tmp_path)
    options = room_for(model, 9, max_model_len=96, speculative_config={"num_speculative_tokens": 3})
    engine, device = start(model, None, mixed=True, **options)
    ids = random_prompt(20)["prompt_token_ids"]
    params = SamplingParams(temperature=0, max_tokens=30, allowed_token_ids=[5, 6], logprobs=0)
    for cached in (0, 48):
        output = run(engine, engine.prepare({"prompt_token_ids": ids}, params))
        assert_scores_follow_transformers(model, ids, output.outputs[0])
        assert output.num_cached_tokens == cached
        ids = [*ids, *output.outputs[0].token_ids, 1]
    accepted = engine.stats().accepted_tokens
    assert engine.plan.graphs and accepted and device.replays == 60 - accepted


@pytest.mark.parametrize("stale", ["block_tables", "slots", "positions", "query_counts"])
def test_a_graph_that_replays_stale_inputs_is_dropped_with_a_note(tiny_model, stale, caplog):
    with caplog.at_level(logging.WARNING, "hexinfer"):
        engine, device = start(tiny_model, stale)
    assert not engine.plan.graphs
    assert "Graphs are off" in caplog.text and "differs from running it eagerly" in caplog.text
    assert_follows_transformers(engine, tiny_model)
    assert device.replays == 0
