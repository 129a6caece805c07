"""What `llm.embed` and `llm.score` take, refuse and guarantee."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from hexinfer import LLM, EngineOptions, HexinferError, PoolingParams, RequestError
from hexinfer.cli import app
from hexinfer.wiring import build_any_engine, build_engine, plan_model
from support.pooling import LENGTH, SMALL, TEXTS, TinyPooler, assert_near, embeddings, scores, unit
from support.prose import PROSE

MIXED = [PROSE[start : start + 3 * start % 97] for start in range(40)]


@pytest.fixture(scope="module")
def llm(bert):
    with LLM(bert.folder, **SMALL) as llm:
        yield llm


@pytest.mark.native
@pytest.mark.parametrize("quantization", [None, "w8a8"])
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_an_embeddings_bits_depend_on_no_batch_thread_or_isa(
    tmp_path, monkeypatch, model_type, quantization
):
    folder = TinyPooler(tmp_path, model_type).folder
    with LLM(folder, quantization=quantization, **SMALL) as llm:
        alone = torch.cat([embeddings(llm, text) for text in MIXED])
        assert embeddings(llm, MIXED).equal(alone)
    monkeypatch.setenv("HEXINFER_CPU_ISA", "portable")
    with LLM(folder, quantization=quantization, threads=2, max_num_batched_tokens=50) as llm:
        assert embeddings(llm, MIXED[::-1]).flip(0).equal(alone)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"quantization": "w8a8"}, 0.995),
        ({"quantization": "fp8"}, 0.98),
        ({"quantization": "w4a8"}, 0.9),
        ({"dtype": "float16"}, 0.9999),
    ],
)
def test_smaller_weights_give_nearly_the_same_embeddings(bert, llm, options, least):
    with LLM(bert.folder, **SMALL, **options) as smaller:
        cosines = (embeddings(smaller, TEXTS) * embeddings(llm, TEXTS)).sum(1)
    assert cosines.mean() > least


def test_ids_dicts_and_arrays_are_the_same_input(bert, llm):
    ids = bert.tokenizer(TEXTS[0])["input_ids"]
    expected = embeddings(llm, TEXTS[0])
    for prompt in (
        {"prompt": TEXTS[0]},
        {"prompt_token_ids": ids},
        ids,
        [ids],
        np.array(TEXTS[:1]),
        iter(TEXTS[:1]),
    ):
        assert embeddings(llm, prompt).equal(expected)
    assert llm.embed([]) == []


def test_dimensions_cuts_before_normalising(bert, llm):
    found = embeddings(llm, TEXTS, pooling_params=PoolingParams(dimensions=5))
    assert_near(found, unit(bert.hidden(text).mean(0)[:5] for text in TEXTS))


def test_an_embedding_model_scores_by_cosine(llm):
    rows = embeddings(llm, TEXTS)
    assert_near(scores(llm, TEXTS[0], TEXTS), rows @ rows[0], 1e-6)
    assert_near(scores(llm, TEXTS, TEXTS[::-1]), (rows * rows.flip(0)).sum(1), 1e-6)


def test_long_text_is_refused_unless_it_may_be_cut(bert, llm):
    with pytest.raises(RequestError, match=f"Prompt 1: .*context length is {LENGTH} .*truncate"):
        llm.embed(["a", PROSE])
    for given, length in ((-1, LENGTH), (9, 9)):
        expected = bert.tokenizer(PROSE, truncation=True, max_length=length)["input_ids"]
        for prompt in (PROSE * 999, " " * 5000 + PROSE, bert.tokenizer(PROSE)["input_ids"]):
            assert llm.embed(prompt, truncate_prompt_tokens=given)[0].prompt_token_ids == expected


@pytest.mark.parametrize(
    ("prompts", "params", "named"),
    [
        (["a", None], {}, "Prompt 1: An input is a text"),
        (["a", "\ud800"], {}, "Prompt 1: .*surrogate"),
        ([[5, 400]], {}, "0 to 399.*check_embedding_ctx_length"),
        ([[]], {}, "empty"),
        (" " * 300_000, {"truncate_prompt_tokens": -1}, "characters"),
        ("a", {"dimensions": 33}, "the model has 32"),
        ("a", {"dimensions": 0}, "dimensions must"),
        ("a", {"prompt_name": "query"}, "no prompt 'query'"),
        ("a", {"truncate_prompt_tokens": 2}, "no room"),
        ("a", {"truncate_prompt_tokens": 999}, "max_model_len 128"),
    ],
    ids=range(10),
)
def test_a_bad_input_is_refused_by_name(llm, prompts, params, named):
    with pytest.raises(RequestError, match=named):
        llm.embed(prompts, pooling_params=PoolingParams(**params))


def test_a_model_that_is_asked_the_wrong_thing_says_what_it_can(bert, llm, tiny_model, make):
    for wrong in (
        lambda: llm.generate("a"),
        lambda: llm.chat([]),
        lambda: build_engine(bert.folder),
    ):
        with pytest.raises(RequestError, match=r"does not generate text\. It embeds.*llm\.embed"):
            wrong()
    with LLM(tiny_model, **SMALL) as generator, pytest.raises(RequestError, match=r"llm\.generate"):
        generator.embed("a")
    reranker = make("bert", "AutoModelForSequenceClassification").folder
    with LLM(reranker, **SMALL) as reranker, pytest.raises(RequestError, match=r"llm\.score"):
        reranker.embed("a")


def test_threads_share_one_model(llm):
    with ThreadPoolExecutor(4) as threads:
        found = torch.cat(list(threads.map(lambda text: embeddings(llm, text), MIXED)))
    assert found.equal(embeddings(llm, MIXED))


def test_a_short_request_joins_the_next_step_and_a_cancelled_one_stops(bert):
    engine = build_any_engine(bert.folder, EngineOptions(max_num_seqs=4, **SMALL))
    done, began, go = [], threading.Event(), threading.Event()

    def note(name):
        done.append(name)
        began.set()
        go.wait()

    corpus, query = (engine.reader.embeddings(["a"] * n, PoolingParams()) for n in (400, 1))
    long = engine.submit(corpus, lambda _: note("long"))
    began.wait()
    short = engine.submit(query, lambda _: (note("short"), long.cancel()))
    go.set()
    short.result()
    engine.close()
    assert "short" in done[:8] and len(done) == 8
    with pytest.raises(HexinferError, match="closed"):
        engine.submit(query)


def test_the_plan_has_the_weights_and_no_cache(bert):
    result = CliRunner().invoke(app, ["plan", str(bert.folder), "--device", "cpu", "--json"])
    plan = json.loads(result.stdout)
    used = sum(p.nbytes for name, p in bert.model.named_parameters() if "pooler" not in name)
    assert (plan["task"], plan["memory"]["weights"], plan["memory"]["kv_cache"]) == (
        "embed",
        used,
        0,
    )
    shown = CliRunner().invoke(app, ["plan", str(bert.folder), "--profile", "h100"]).stdout
    assert "mean pooling, normalised" in shown and "kv_cache" not in shown


def test_a_context_that_memory_cannot_hold_is_cut_or_refused(bert):
    huge = {"hf_overrides": {"max_position_embeddings": 1 << 24, "intermediate_size": 4096}}
    plan = plan_model(bert.folder, EngineOptions(**huge), profile="h100")
    assert plan.notes and plan.memory.footprint.total < plan.device.total_memory
    with pytest.raises(HexinferError, match=f"--max-model-len {plan.max_model_len}"):
        plan_model(bert.folder, EngineOptions(max_model_len=1 << 24, **huge), profile="h100")
