"""Latent attention in Triton's interpreter. The experts' contract is in test_interpreted.py."""

import json

import attrs
import pytest
import torch

from hexinfer import SamplingParams
from hexinfer.adapters.shared.triton.mla.tuning import LatentTiles, LatentTuning
from hexinfer.adapters.shared.triton.tuning import Tuning
from hexinfer.domain import EngineOptions, IndexerSpec, LatentSpec
from hexinfer.domain.model import latent
from hexinfer.domain.requests.outputs import join_deltas
from hexinfer.testing import AdapterContract
from hexinfer.wiring import build_engine, open_runtime
from support.mla import LatentWorkload
from support.models import oracle_logprobs, random_prompt, save_tiny_model
from support.triton_ops import host_adapter


class WideTiles(LatentTuning):
    """The interpreter pays for each tile, whatever its size. Both orientations run."""

    def decode(self, job):
        return LatentTiles(16, 128, warps=4, stages=2, turned=job.operand_bytes == 2)

    def prefill(self, job):
        return LatentTiles(64, 128, warps=4, stages=1, turned=job.operand_bytes == 4)

    def index(self, job):
        return 512, 1

    def one_token(self, job):
        return self.decode(job), 64, 4


ADAPTER = host_adapter(Tuning(shared_memory=1 << 20, processors=5, latent=WideTiles()))
SPEC = LatentSpec(
    heads=2, latent_size=32, rotary_size=8, key_size=8, value_size=8, indexer=IndexerSpec(4, 16, 20)
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


class TestFloat16(AdapterContract):
    adapter = ADAPTER
    # It runs all of triton_mla's code too.
    attention_backends = ("mla_sparse",)
    dtypes = kv_dtypes = ("float16",)


class TestFloat32(TestFloat16):
    dtypes = kv_dtypes = ("float32",)

    @pytest.fixture(autouse=True)
    def _one_shape(self, request):
        if "case" in request.fixturenames:
            pytest.skip("the interpreter is slow, and float16 takes every shape")


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8_e4m3", "fp8_e5m2"])
def test_every_cache_is_read(kv_dtype):
    workload = LatentWorkload(
        open_runtime(ADAPTER), SPEC, [(300, 1), (22, 2)], torch.float16, kv_dtype
    )
    workload.run(workload.bind_attend())
    assert workload.worst_error() < 2e-3
    workload.run(workload.bind_select(), workload.bind_attend_selected())
    assert workload.worst_error(sparse=True) < 2e-3
    assert workload.share_of_best_selected() >= 0.95


@pytest.mark.parametrize("length", [5, 400])
def test_one_token_is_stored_and_read_by_one_command(length):
    workload = LatentWorkload(open_runtime(ADAPTER), SPEC, [(length, 1)], torch.float32, "float32")
    workload.run(workload.bind_attend().after(workload.bind_stores()[0]))
    assert (workload.held("latent", workload.batch.slots) == 1).all()
    assert workload.worst_error() < 1e-5


def test_the_indexer_takes_tokens_in_slices_that_fit_its_scratch(monkeypatch):
    monkeypatch.setattr(latent, "_INDEX_SCORES", 100)
    workload = LatentWorkload(
        open_runtime(ADAPTER), SPEC, [(40, 2), (30, 3)], torch.float32, "float32"
    )
    workload.run(workload.bind_select())
    assert workload.share_of_best_selected() == 1


def test_slots_and_blocks_past_the_cache_reach_no_other_memory():
    workload = LatentWorkload(open_runtime(ADAPTER), SPEC, [(30, 2)], torch.float32, "float32")
    before = {name: plane.clone() for name, plane in workload.cache.planes.items()}
    workload.batch.slots.copy_(torch.tensor([32, 2**31 - 1]))
    workload.batch.block_tables.copy_(torch.tensor([[-5, 2**31 - 1]]))
    workload.run(*workload.bind_stores(), workload.bind_attend(), workload.bind_select())
    assert (
        workload.out.isfinite().all()
        and workload.selected.min() >= 0
        and workload.selected.max() < 32
    )
    workload.selected.fill_(2**31 - 1)
    workload.run(workload.bind_attend_selected())
    assert workload.out.isfinite().all()
    assert all(plane.equal(before[name]) for name, plane in workload.cache.planes.items())


def test_the_budget_holds_the_scratch_of_v32s_attention_and_experts(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "q_lora_rank": 16, "vocab_size": 16}
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 16}
    config = {"model_type": "deepseek_v32", "num_attention_heads": 128, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | counts))
    kernels = host_adapter(Tuning(shared_memory=1 << 20, processors=10_000)).kernels()
    adapter = attrs.evolve(ADAPTER, kernels=lambda: kernels)
    options = EngineOptions(load_format="dummy", max_num_seqs=1, max_num_batched_tokens=512)
    plan = build_engine(tmp_path, options, adapters=[adapter]).plan
    scratch = sum(each.nbytes for each in kernels.experts._target._scratch.values())
    counted = plan.memory.footprint.overhead - plan.platform.overhead
    assert plan.max_model_len == 163_840 and 0.85 * counted < scratch <= counted


@pytest.mark.parametrize("model_type", ["deepseek_v32", "youtu"])
def test_a_model_follows_transformers_through_prefill_and_decode(model_type, tmp_path):
    small = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "index_topk": 3}
    small |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    model = save_tiny_model(tmp_path, model_type, **small)
    options = EngineOptions(max_num_seqs=2, max_num_batched_tokens=3, max_model_len=32)
    engine = build_engine(model, options, adapters=[ADAPTER])
    prompt = random_prompt(5)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
    engine.add(engine.prepare(prompt, params))
    deltas = []
    while engine.unfinished:
        deltas += engine.step()
    answer = join_deltas(deltas, None, prompt["prompt_token_ids"]).outputs[0]
    expected = oracle_logprobs(model, [*prompt["prompt_token_ids"], *answer.token_ids])[4:]
    steps = zip(answer.token_ids, answer.logprobs, strict=True)
    found = [step[token].logprob for token, step in steps]
    assert found == pytest.approx(expected[range(2), answer.token_ids].tolist(), abs=1e-4)


def test_a_few_queries_on_a_long_context_are_split_among_other_sequences():
    spans = [(9, 9), (1290, 12), (70, 1), (1100, 3)]
    workload = LatentWorkload(open_runtime(ADAPTER), SPEC, spans, torch.float32, "float32")
    command = workload.bind_attend()
    for _ in range(2):  # the second run finds the first one's counters
        workload.run(command)
        assert workload.worst_error() < 1e-5
