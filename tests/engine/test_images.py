"""Images in the engine: its two caches, its turns with other streams, and chat."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, RequestError, SamplingParams
from hexinfer.engine.images import encoding
from hexinfer.wiring import plan_model
from support.kv_transfer import decode, engines, prefill
from support.lora import save_adapter, save_merged
from support.ranks import threaded_llm
from support.speculators import ALWAYS, save_eagle3
from support.vision import SCORED, VisionModel, data_url, picture, saved, scores

SMALL = {"max_model_len": 400, "max_num_seqs": 4, "threads": 1, "device": "cpu", "block_size": 4}
A, B, C = (picture(40, 30, seed) for seed in range(3))


@pytest.fixture(scope="module", params=["gemma3", "qwen3_5"])
def either(request, tmp_path_factory):
    splittable = {"qwen3_5": {"linear_key_head_dim": 32, "linear_value_head_dim": 32}}
    folder = tmp_path_factory.mktemp("vision")
    return VisionModel(request.param, folder, splittable.get(request.param))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return VisionModel("idefics3", tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model.folder, **SMALL, limit_mm_per_prompt={"image": 9, "video": 0}) as llm:
        yield llm


def encoded(llm):
    return llm.engine.stats().encoded_images


def test_batches_chunks_drafts_preemption_and_caches_keep_the_bits(either):
    prompts = [either.prompt(images) for images in ([A, B], [A, C], [B], [A, B])]
    params = SCORED.replace(max_tokens=24, allowed_token_ids=[5, 6])
    with LLM(either.folder, **SMALL, enable_prefix_caching=False) as llm:
        expected = [scores(llm.generate(prompt, params)[0]) for prompt in prompts]
        tight = llm.plan.cache_groups.blocks_for(160) * llm.plan.cache_groups.block_bytes
    assert expected[0] != expected[1]
    options = {"max_num_batched_tokens": 31, "speculative_config": "ngram", "threads": 2}
    for more in ({}, {"kv_cache_memory_bytes": tight, "max_model_len": 160}):
        with LLM(either.folder, **SMALL | options | more) as llm:
            assert list(map(scores, llm.generate(prompts, params, use_tqdm=False))) == expected
            again = llm.generate(prompts[-1], params)[0]
            assert scores(again) == expected[-1] and encoded(llm) == 3
            assert more or again.num_cached_tokens


def with_mtp_layer(source, folder):
    """It is a copy of the last layer."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name in [name for name in tensors if "layers.1." in name]:
        tensors[f"mtp.layers.0.{name.partition('layers.1.')[2]}"] = tensors[name].clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(64)
    tensors["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_draft_model_an_mtp_layer_or_an_eagle3_head_changes_no_bit(either, tmp_path):
    folder, draft = either.folder, {"model": str(either.folder)}
    if either.model_type == "qwen3_5":
        folder, draft = with_mtp_layer(folder, tmp_path / "mtp"), {"method": "mtp"}
    prompts = [either.prompt([A, B]), either.prompt([C])]
    params, answers = SCORED.replace(max_tokens=12, allowed_token_ids=[5, 6]), []
    head = {"model": str(save_eagle3(tmp_path, folder))}
    for chosen in (None, draft, head):
        config = chosen and ALWAYS | chosen | {"prompt_lookup_min": 64}
        with LLM(folder, **SMALL, speculative_config=config) as llm:
            answers.append(list(map(scores, llm.generate(prompts, params, use_tqdm=False))))
            assert not chosen or llm.engine.stats().accepted_tokens
    assert answers[0] == answers[1] == answers[2]


def test_a_second_rank_and_a_decode_engine_give_the_same_bits(either):
    prompt, options = either.prompt([A, B]), {"max_model_len": 256, "max_num_seqs": 4}
    with threaded_llm(either.folder, 2, **options) as llm:
        split = scores(llm.generate(prompt, SCORED)[0])
    with threaded_llm(either.folder, 1, stages=2, **options) as llm:
        assert scores(llm.generate(prompt, SCORED)[0]) == split
    with engines(either.folder) as (sender, receiver):
        fetched = decode(receiver, prompt, SCORED, prefill(sender, prompt))
        other = decode(receiver, either.prompt([C, B]), SCORED, prefill(sender, prompt))
        assert receiver.kv_transfer.stats().transfers == 1
    assert fetched.num_cached_tokens > 50 and scores(fetched) == split != scores(other)
    assert either.error(prompt, fetched) < 1e-3


def test_an_adapter_reads_images_as_its_merged_model_does(llm, model, tmp_path):
    adapter, prompt = (
        save_adapter(tmp_path / "a", model.folder, only="text_model.layers"),
        model.prompt([A]),
    )
    with LLM(save_merged(tmp_path / "merged", model.folder, adapter), **SMALL) as merged:
        expected = [scores(each.generate(prompt, SCORED)[0]) for each in (merged, llm)]
    with LLM(model.folder, **SMALL, enable_lora=True) as both:
        outputs = both.generate([prompt] * 2, SCORED, lora_request=[adapter, None])
        with pytest.raises(HexinferError, match="encoder of images"):
            both.engine.load_lora(save_adapter(tmp_path / "b", model.folder))
    for output, steps in zip(outputs, expected, strict=True):
        assert scores(output) == [pytest.approx(step, abs=1e-4) for step in steps]


def test_the_prefix_cache_stops_at_an_image_that_differs(llm, model):
    first, same, other = (
        llm.generate(model.prompt([A, image]), SCORED)[0] for image in (B, B.copy(), C)
    )
    places = [at for at, token in enumerate(first.prompt_token_ids) if token == 258]
    assert same.num_cached_tokens > places[-1]
    assert other.num_cached_tokens == places[len(places) // 2] // 4 * 4
    assert model.error(model.prompt([A, C]), other) < 1e-3


def test_an_image_is_encoded_once_for_each_salt(llm, model):
    before, file = encoded(llm), saved(picture(20, 20, 9))
    llm.generate([model.prompt([file, file], text) for text in "ab"], SCORED, use_tqdm=False)
    assert encoded(llm) == before + 1
    for salt in "xxy":
        llm.generate(model.prompt([file]) | {"cache_salt": salt}, SCORED)
    assert encoded(llm) == before + 3


def test_a_small_encoder_cache_evicts_and_makes_requests_wait(llm, model):
    prompts, one = [model.prompt([image]) for image in (A, B, C, A)], 5 * 4 * 64 * 4
    with LLM(model.folder, **SMALL, encoder_cache_bytes=one) as small:
        outputs = small.generate(prompts, SCORED.replace(n=2), use_tqdm=False)
        assert encoded(small) == 4
        with pytest.raises(RequestError, match=f"--encoder-cache-bytes {2 * one}"):
            small.generate(model.prompt([A, B]))
    assert list(map(scores, outputs)) == list(map(scores, llm.generate(prompts, SCORED)))


def test_a_stream_goes_on_while_an_image_is_encoded_and_an_abort_ends_that(llm, model, monkeypatch):
    clock = iter(range(10**9))  # each turn then has time for one op
    monkeypatch.setattr(encoding, "time", type("", (), {"monotonic": lambda: next(clock) * 0.4}))
    engine, before = llm.engine, encoded(llm)
    stream = engine.add(engine.prepare("Hi", SamplingParams(max_tokens=300, ignore_eos=True)))
    seeing = engine.add(engine.prepare(model.prompt([picture(30, 30, 7)]), SCORED))
    for _ in range(20):
        assert [delta.request_id for delta in engine.step()] == [stream]
    engine.abort(seeing)
    while engine.unfinished:
        engine.step()
    assert encoded(llm) == before
    prompt = model.prompt([picture(30, 30, 7)])
    assert model.error(prompt, llm.generate(prompt, SCORED)[0]) < 1e-3


def test_token_ids_take_images_as_text_does(llm, model):
    prompt = model.prompt([A])
    ids = llm.get_tokenizer().encode(prompt["prompt"])
    given = {"prompt_token_ids": ids, "multi_modal_data": {"image": A}}
    assert scores(llm.generate(given, SCORED)[0]) == scores(llm.generate(prompt, SCORED)[0])


def test_a_chat_takes_each_spelling_of_an_image_in_any_role(llm, model):
    text = {"type": "text", "text": "Hi"}
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "image_pil", "image_pil": A}, text, text]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": data_url(B)}}]},
        {"role": "user", "content": [text, {"type": "image", "image": saved(C)}]},
    ]
    (output,) = llm.chat(messages, SCORED)
    assert "[user](<image>)Hi\nHi</s>" in output.prompt and "Hi(<image>)</s>" in output.prompt
    prompt = {"prompt": output.prompt.removeprefix("<s>"), "multi_modal_data": {"image": [A, B, C]}}
    assert model.error(prompt, output) < 1e-3


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% for p in m.content %}{{ p.text if p.text else '<image>' }}{% endfor %}",
    ],
)
def test_a_template_may_read_only_strings_or_only_parts(llm, content):
    parts = [{"type": "image", "image": A}, {"type": "text", "text": "Hi"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Yes"}]
    template = "{% for m in messages %}[" + content + "]{% endfor %}"
    assert llm.engine.prepare_chat(messages, chat_template=template).text == "[<image>Hi][Yes]"


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("Hi", {"image": A}, "0 of <image>, and needs one for each of its 1"),
        ("<image>" * 10, {"image": [A] * 10}, "--limit-mm-per-prompt"),
        ("<image>" * 9, {"image": [A] * 9}, "maximum context length"),
        ("<image>", {"video": A}, "multi_modal_data must be"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(llm, text, data, message):
    with pytest.raises(RequestError, match=message):
        llm.generate({"prompt": text, "multi_modal_data": data})


def test_the_plan_counts_the_encoder_unless_images_are_off(llm, model):
    plan, text = (
        plan_model(model.folder, EngineOptions(**SMALL, language_model_only=off))
        for off in (False, True)
    )
    tower = sum(p.numel() * 4 for n, p in model.model.named_parameters() if "text_m" not in n)
    tower -= model.model.lm_head.weight.numel() * 4
    added = plan.memory.footprint.weights - text.memory.footprint.weights
    assert added == pytest.approx(tower, rel=0.05)
    assert plan.memory.footprint.activations > text.memory.footprint.activations + (512 << 20)
    assert llm.plan.memory.footprint.weights == pytest.approx(plan.memory.footprint.weights, 0.1)
    with LLM(model.folder, **SMALL, language_model_only=True) as blind:
        with pytest.raises(RequestError, match="reads only text"):
            blind.generate(model.prompt([A]))
        assert scores(blind.generate("Hi", SCORED)[0]) == scores(llm.generate("Hi", SCORED)[0])


def test_a_cache_with_no_prefix_lm_mask_runs_the_text_and_says_so(either):
    options = EngineOptions(**SMALL, kv_cache_dtype="turboquant_k8v4")
    plan = plan_model(either.folder, options)
    needs_mask = either.model_type == "gemma3"
    assert (plan.model.vision is None) == needs_mask == ("Images are off" in "".join(plan.notes))


def test_the_processor_may_be_nested_and_its_settings_replaced(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    assert plan_model(folder).model.vision is None
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    with LLM(folder, **SMALL, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        assert llm.engine.prepare(model.prompt([A])).token_ids.count(258) == 4
    with pytest.raises(HexinferError, match="Did you mean do_image_splitting"):
        plan_model(folder, EngineOptions(mm_processor_kwargs={"image_splitting": False}))
