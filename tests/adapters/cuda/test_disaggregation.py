"""KV moving between the GPU and a CPU, through the connector's Python API."""

import itertools

import pytest
import torch

from hexinfer.domain.cache.spec import CachePlane, CacheSpec
from hexinfer.domain.dtypes import DType, Layout
from hexinfer.domain.kv_transfer.plan import Side
from support.across_devices import (
    check_cpu_prefill_to_busy_decode,
    check_greedy_tokens,
    check_prefill_to_other_process,
)
from support.bare_caches import check_random_bytes_arrive, paired
from support.rank_pool import rank_processes

PLANES = (CachePlane("key", 8, 1024, DType.BFLOAT16), CachePlane("scale", 8, 1, DType.FLOAT32))


@pytest.fixture(scope="module")
def processes():
    with rank_processes(1) as processes:
        yield processes


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_cuda_prefill_and_cpu_decode_follow_transformers(tiny_model, processes, layout):
    answers = check_prefill_to_other_process(tiny_model, "cuda", processes, kv_cache_layout=layout)
    check_greedy_tokens(tiny_model, answers)


@pytest.mark.parametrize("layouts", [("HND", "HND"), ("NHD", "HND"), ("HND", "NHD")])
def test_nixl_reads_another_process_gpu_cache(tiny_model, processes, layouts):
    pytest.importorskip("nixl")
    options = {
        "kv_transfer_config": {"kv_connector": "NixlConnector"},
        "kv_cache_layout": layouts[0],
    }
    decoder = {"device": "cuda", "kv_cache_layout": layouts[1]}
    answers = check_prefill_to_other_process(tiny_model, "cuda", processes, decoder, **options)
    check_greedy_tokens(tiny_model, answers)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8"])
def test_narrow_caches_arrive_byte_for_byte(tiny_model, processes, kv_dtype):
    if torch.cuda.get_device_capability() < ((8, 9) if kv_dtype == "fp8" else (8, 0)):
        pytest.skip(f"This GPU has no {kv_dtype}.")
    options = {"dtype": "bfloat16", "kv_cache_dtype": kv_dtype}
    assert len(check_prefill_to_other_process(tiny_model, "cuda", processes, **options)) == 2


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.parametrize(("sent", "received"), list(itertools.product(Layout, Layout)))
def test_staging_keeps_every_byte_over_many_messages(devices, sent, received):
    specs, blocks = [CacheSpec(PLANES)] * 4, [7, 0, 3, 4, 1, 6, 5, 2]
    with paired(specs, Side(1, sent, 16), Side(2, received, 32), devices) as pair:
        check_random_bytes_arrive(specs, *pair, range(5, 123), blocks, blocks[:4])


def test_a_gpu_takes_kv_in_while_it_replays_graphs(tiny_model):
    check_greedy_tokens(tiny_model, check_cpu_prefill_to_busy_decode(tiny_model, "cuda"))
