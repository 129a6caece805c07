"""`engine.kv_transfer`, between two engines in this process."""

import threading

import attrs
import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.adapters.distributed.fingerprint import fingerprint
from hexinfer.adapters.distributed.kv_transfer.link import Link
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.wiring import plan_model
from support.kv_transfer import SMALL, decode, engines, greedy, prefill, run
from support.models import edit_json, random_prompt, save_tiny_model
from support.server import wait_until


@pytest.fixture(scope="module")
def pair(tiny_model):
    with engines(tiny_model, decoder={"block_size": 12}, kv_lease=60) as pair:
        yield pair


@pytest.fixture(scope="module")
def alone(tiny_model):
    with LLM(tiny_model, **SMALL) as llm:
        yield lambda prompt, sampling: llm.generate(prompt, sampling)[0]


def test_a_role_prefers_hnd(tiny_model):
    options = EngineOptions(kv_role="prefill")
    assert plan_model(tiny_model, options, profile="h100").kv_cache_layout == "HND"


def test_only_what_the_prefix_cache_lacks_is_pulled(pair, alone):
    sender, receiver = pair
    ids = random_prompt(61, seed=1)["prompt_token_ids"]
    sampling = SamplingParams(n=3, seed=5, max_tokens=6, logprobs=2)
    for length, pulled in ((30, 29), (61, 60 - 24), (61, 0), (1, 0)):
        prompt, before = {"prompt_token_ids": ids[:length]}, receiver.kv_transfer.stats().tokens
        output = decode(receiver, prompt, sampling, prefill(sender, prompt))
        assert output.outputs == alone(prompt, sampling).outputs
        assert receiver.kv_transfer.stats().tokens - before == pulled
        wait_until(lambda: sender.stats().used_blocks == 0)
    assert sender.kv_transfer.stats().expired == 0


def test_batches_that_fit_only_one_at_a_time_do_not_hold_each_other_up(pair):
    sender = pair[0]
    count, batches = sender.stats().total_blocks // 12, []
    for batch in range(2):
        prompts = [random_prompt(12 * 16, seed=(batch + 1) * 1000 + n) for n in range(count)]
        requests = [attrs.evolve(sender.prepare(p, greedy(1)), group=prompts[0]) for p in prompts]
        requests, params = sender.kv_transfer.export(requests)
        batches.append(({sender.add(request) for request in requests}, params))
    for ids, params in batches:
        for _ in range(4 * count):
            ids -= {delta.request_id for delta in sender.step()}
        assert not ids
        sender.kv_transfer.release(params)


def test_one_changed_weight_changes_the_fingerprint(tiny_model, model_copy):
    tensors = load_file(model_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][7, 5] += 1
    save_file(tensors, model_copy / "model.safetensors")
    prints = {fingerprint(HuggingFaceModel(str(m)).checkpoint()) for m in (tiny_model, model_copy)}
    assert len(prints) == 2


def test_kv_for_other_tokens_is_never_used(pair, alone):
    sender, receiver = pair
    prompt = random_prompt(40, seed=2)
    output = decode(receiver, prompt, greedy(6), prefill(sender, random_prompt(40, seed=3)))
    assert output.num_cached_tokens == 0 and output.outputs == alone(prompt, greedy(6)).outputs


def test_others_decode_during_a_transfer_and_an_abort_leaks_nothing(pair, monkeypatch):
    sender, receiver = pair
    go_on, move = threading.Event(), Link.move
    monkeypatch.setattr(Link, "move", lambda *arguments: go_on.wait() and move(*arguments))
    prompt = random_prompt(40, seed=4)
    params = prefill(sender, prompt)
    waiting = receiver.add(*receiver.kv_transfer.fetch([receiver.prepare(prompt)], params))
    other = receiver.add(receiver.prepare("Hello", greedy(5)))
    try:
        deltas = []
        while receiver.unfinished > 1:
            deltas += receiver.step()
        assert [delta.request_id for delta in deltas] == [other] * 5
        receiver.abort(waiting)
        assert receiver.stats().used_blocks == 4
    finally:
        go_on.set()
    wait_until(lambda: sender.stats().used_blocks == receiver.stats().used_blocks == 0)


@pytest.mark.parametrize(
    ("both", "decoder"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, {"kv_cache_layout": "NHD"}),
        ({"quantization": "w8a8"}, {"speculative_config": "ngram"}),
        ({}, {"device": "reference"}),
    ],
)
def test_other_formats_and_adapters_give_one_engines_tokens(tiny_model, both, decoder):
    prompt = random_prompt(45, seed=5)
    with engines(tiny_model, decoder=decoder, **both) as (sender, receiver):
        output = decode(receiver, prompt, greedy(8), prefill(sender, prompt))
        expected = run(sender, sender.prepare(prompt, greedy(8)))
    assert output.num_cached_tokens == 44 and output.outputs == expected.outputs


@pytest.mark.parametrize(
    ("kind", "settings", "both"),
    [
        ("llama", {"num_hidden_layers": 5}, {"kv_cache_dtype": "turboquant_k3v4_nc"}),
        ("deepseek_v32", {}, {}),
    ],
)
def test_packed_and_latent_caches_cross_too(tmp_path, kind, settings, both):
    model, prompt = save_tiny_model(tmp_path, kind, **settings), random_prompt(45, seed=6)
    with engines(model, decoder={"block_size": 8}, **both) as (sender, receiver):
        output = decode(receiver, prompt, greedy(8, logprobs=0), prefill(sender, prompt))
        expected = run(sender, sender.prepare(prompt, greedy(8, logprobs=0))).outputs[0]
    assert output.num_cached_tokens == 44 and output.outputs[0].token_ids == expected.token_ids
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected.cumulative_logprob, 1e-4)


def test_embeddings_are_told_apart(tiny_model):
    rows = torch.randn(2, 20, 96, generator=torch.Generator().manual_seed(0))
    first, second = ({"prompt_embeds": each} for each in rows)
    with engines(tiny_model, enable_prompt_embeds=True) as (sender, receiver):
        for prompt, cached in ((second, 0), (first, 19)):
            output = decode(receiver, prompt, greedy(2), prefill(sender, first))
            assert output.num_cached_tokens == cached


def change_weights(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors.get(name))
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "decoder", "cause"),
    [
        (
            lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.5),
            {},
            "model: 'config.rms_norm_eps' is '0.5' here",
        ),
        (
            lambda folder: change_weights(folder, "model.layers.1.mlp.up_proj.weight", torch.neg),
            {},
            "model: 'weights'",
        ),
        (
            lambda folder: change_weights(
                folder, "model.layers.1.self_attn.k_scale", lambda _: torch.tensor(4.0)
            ),
            {},
            "KV scales: 'kv_scale.1' is '4.0 1.0' here and '1.0 1.0' on the peer",
        ),
        (id, {"kv_cache_dtype": "bfloat16"}, "KV dtype: .* 'bfloat16' here and 'fp8_e4m3'"),
        (id, {"quantization": "w8a8"}, "quantisation"),
    ],
)
def test_the_handshake_names_what_differs(tiny_model, model_copy, change, decoder, cause):
    change(model_copy)
    with (
        pytest.raises(HexinferError, match=f"The two sides differ in {cause}"),
        engines(tiny_model, model_copy, decoder, kv_cache_dtype="fp8"),
    ):
        pass
