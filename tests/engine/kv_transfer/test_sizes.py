"""Prefill and decode in separate processes, at different sizes, in all four pairs of layouts."""

import contextlib
import itertools

import pytest

from hexinfer import LLM
from hexinfer.adapters.distributed.kv_transfer import over_gloo, staging
from support import across_devices, kv_transfer, rank_pool
from support.gguf_files import qwen3_5, write_gguf
from support.models import SMOLLM_135M, random_prompt, save_tiny_model
from support.rank_pool import RemoteEngine, rank_processes

LAYOUTS = ("HND", "NHD")
DTYPES = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}
SMALL = {"device": "cpu", "threads": 1, "max_model_len": 128, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def processes():
    with rank_processes(6) as processes:
        yield processes


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The tiny one has two KV heads, so that four ranks hold copies."""
    tiny = save_tiny_model(tmp_path_factory.mktemp("four"), hidden_size=128, intermediate_size=256)
    return {"smollm": SMOLLM_135M, "tiny": tiny}


@pytest.mark.parametrize(
    ("name", "senders", "receivers", "dtype", "connector"),
    [
        *(("tiny", 2, 4, dtype, "GlooConnector") for dtype in DTYPES),
        ("smollm", 1, 3, "float32", "GlooConnector"),
        ("smollm", 3, 1, "fp8", "GlooConnector"),
        ("smollm", 1, 3, "bfloat16", "NixlConnector"),
        ("smollm", 3, 1, "bfloat16", "NixlConnector"),
    ],
)
def test_the_bytes_sent_arrive_and_the_tokens_are_one_engines(
    processes, models, name, senders, receivers, dtype, connector
):
    model, options, sampling = models[name], SMALL | DTYPES[dtype], kv_transfer.greedy(4)
    prompts = [random_prompt(21 + 4 * n, seed=n) for n in range(4)]
    with contextlib.ExitStack() as stack:

        def start(ranks, **own):
            engines = [
                RemoteEngine(ranks, model, kv_cache_layout=layout, **options, **own)
                for layout in LAYOUTS
            ]
            return [stack.enter_context(contextlib.closing(engine)) for engine in engines]

        over = {"kv_transfer_config": {"kv_connector": connector}}
        prefills = start(processes[:senders], kv_role="prefill", kv_port=0, **over)
        with LLM(model, **options) as llm:
            expected = [out.outputs[0].token_ids for out in llm.generate(prompts, sampling)]
        peers = [engine.call(rank_pool.address) for engine in prefills]
        decodes = start(processes[senders:][:receivers], kv_role="decode", kv_peers=peers, **over)
        pairs = itertools.product(prefills, decodes)
        for (prefill, decode), prompt, tokens in zip(pairs, prompts, expected, strict=True):
            decode.call(rank_pool.wait_for_peers)
            params = prefill.call(kv_transfer.prefill, prompt)
            output = decode.call(kv_transfer.decode, prompt, sampling, params)
            assert output.num_cached_tokens == len(prompt["prompt_token_ids"]) - 1
            assert output.outputs[0].token_ids == tokens
            sent = {item for rank in prefill.last_kv("prefill") for item in rank.items()}
            received = {item for rank in decode.last_kv("decode") for item in rank.items()}
            assert received == sent and len(sent) == {"tiny": 2 * 2 * 2, "smollm": 30 * 2 * 3}[name]


def test_the_state_of_tiled_value_heads_goes_from_two_ranks_to_one(processes, tmp_path):
    model, options = write_gguf(tmp_path / "m.gguf", *qwen3_5()), SMALL | {"max_model_len": 512}
    prompt = {"prompt_token_ids": [n % 23 for n in range(300)]}
    sampling = kv_transfer.greedy(4, logprobs=1)
    sender = RemoteEngine(processes[:2], model, kv_role="prefill", kv_port=0, **options)
    with contextlib.closing(sender), LLM(model, **options) as alone:
        peer = sender.call(rank_pool.address)
        with LLM(model, kv_role="decode", kv_peers=peer, **options) as llm:
            llm.engine.kv_transfer.wait_for_peers()
            params = sender.call(kv_transfer.prefill, prompt)
            output = kv_transfer.decode(llm.engine, prompt, sampling, params)
        assert output.num_cached_tokens
        assert output.outputs == alone.generate(prompt, sampling)[0].outputs


def test_the_gpus_checks_pass_with_a_cpu_staged_as_a_device(processes, tiny_model, monkeypatch):
    monkeypatch.setattr(over_gloo, "open_staging", staging.DeviceStaging)
    answers = across_devices.check_prefill_to_other_process(tiny_model, "cpu", processes[:1])
    answers += across_devices.check_cpu_prefill_to_busy_decode(tiny_model, "cpu")
    across_devices.check_greedy_tokens(tiny_model, answers)
