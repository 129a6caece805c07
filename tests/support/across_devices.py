"""Checks of a transfer between any two devices. A GPU's tests and the CPU's share them."""

import contextlib

from hexinfer import EngineOptions
from hexinfer.wiring import build_engine

from . import kv_transfer, rank_pool
from .models import oracle_logprobs, random_prompt
from .rank_pool import RemoteEngine

_SMALL = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": "16MiB"}
# The tiny model's table is padded past these, and padding is never sampled.
_TOKENIZER_IDS = 258


def check_prefill_to_other_process(model, device, processes, decoder=None, **options):
    """Prefill runs here, and decode on a CPU unless `decoder` says. Returns prompts and answers."""
    options, answers = _SMALL | {"threads": 1} | options, []
    with kv_transfer.KVRecorder() as recorder, contextlib.ExitStack() as stack:
        own = EngineOptions(device=device, kv_role="prefill", kv_port=0, **options)
        prefill = stack.enter_context(build_engine(model, own))
        options |= {"kv_role": "decode", "kv_peers": prefill.kv_transfer.address, "block_size": 8}
        decode = RemoteEngine(processes, model, **options | {"device": "cpu"} | (decoder or {}))
        stack.callback(decode.close)
        decode.call(rank_pool.wait_for_peers)
        for length in (17, 100):
            prompt = random_prompt(length, seed=length)
            params = kv_transfer.prefill(prefill, prompt)
            output = decode.call(kv_transfer.decode, prompt, kv_transfer.greedy(8), params)
            assert output.num_cached_tokens == length - 1
            assert decode.last_kv("decode") == [recorder.take("prefill")]
            answers.append((prompt["prompt_token_ids"], output.outputs[0].token_ids))
    return answers


def check_cpu_prefill_to_busy_decode(model, device):
    """Each transfer arrives while earlier answers are being decoded."""
    options, prompts, deltas = _SMALL | {"threads": 1}, {}, []
    sending = EngineOptions(device="cpu", kv_role="prefill", kv_port=0, **options)
    with build_engine(model, sending) as prefill:
        options |= {"kv_role": "decode", "kv_peers": prefill.kv_transfer.address}
        with build_engine(model, EngineOptions(device=device, **options)) as decode:
            decode.kv_transfer.wait_for_peers()
            for number in range(6):
                prompt = random_prompt(20 + 13 * number, seed=number)
                request = decode.prepare(prompt, kv_transfer.greedy(24))
                [request] = decode.kv_transfer.fetch(
                    [request], kv_transfer.prefill(prefill, prompt)
                )
                prompts[decode.add(request)] = prompt["prompt_token_ids"]
                deltas += [delta for _ in range(5) for delta in decode.step()]
            while decode.unfinished:
                deltas += decode.step()
            assert decode.kv_transfer.stats().transfers == len(prompts)
    return [
        (prompt, [token for d in deltas if d.request_id == name for token in d.token_ids])
        for name, prompt in prompts.items()
    ]


def check_greedy_tokens(model, answers):
    for prompt, tokens in answers:
        scores = oracle_logprobs(model, prompt + tokens)
        assert scores[len(prompt) - 1 : -1, :_TOKENIZER_IDS].argmax(-1).tolist() == tokens
