"""`hexinfer compare`, against transformers' own predictions."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from hexinfer import LLM, HexinferError
from hexinfer.cli import app
from support.accuracy import divergence, perplexity
from support.gguf_files import llama, write_gguf
from support.models import oracle_logprobs, save_byte_tokenizer, save_tiny_model

TEXT = "Première ligne,\nand a second line of text."


def run(model, reference, *flags):
    command = ["compare", model, "--against", reference, "--threads", 1, *flags]
    return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).stdout


def saved(folder, **config):
    save_byte_tokenizer(save_tiny_model(folder, **config))
    return folder


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_the_figures_are_those_of_transformers(tiny_model, tmp_path, newline):
    other = saved(tmp_path / "other", rms_norm_eps=0.05)
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline=newline)
    found = json.loads(run(other, tiny_model, "--text", text, "--json"))
    ids = AutoTokenizer.from_pretrained(tiny_model).encode(TEXT)
    ours, theirs = (oracle_logprobs(model, ids) for model in (other, tiny_model))
    agreed = (ours[:-1].argmax(-1) == theirs[:-1].argmax(-1)).float().mean().item()
    assert found["tokens"] == len(ids) - 1
    assert found["kl"] == pytest.approx(divergence(theirs[:-1], ours[:-1]), rel=0.02)
    assert found["kl"] > 1e-4
    assert found["top1_agreement"] == pytest.approx(agreed, abs=1.5 / len(ids))
    assert found["model"]["perplexity"] == pytest.approx(perplexity(ours, ids), rel=0.01)
    assert found["reference"]["perplexity"] == pytest.approx(perplexity(theirs, ids), rel=0.01)


def test_engine_options_apply_to_the_model_alone(tiny_model):
    same = json.loads(run(tiny_model, tiny_model, "--max-tokens", 200, "--json"))
    assert (same["kl"], same["top1_agreement"], same["perplexity_ratio"]) == (0, 1, 1)
    flags = "--max-tokens", 200, "--quantization", "w8a8"
    int8 = json.loads(run(tiny_model, tiny_model, *flags, "--json"))
    assert int8["reference"]["perplexity"] == same["reference"]["perplexity"]
    assert int8["kl"] > 0
    assert int8["model"]["weight_bytes"] < int8["reference"]["weight_bytes"]
    assert f"{int8['kl']:.3g}" in run(tiny_model, tiny_model, *flags)


def test_the_reference_takes_the_named_tokenizer_too(tmp_path):
    metadata, tensors = llama(width=32)
    known = write_gguf(tmp_path / "known.gguf", metadata, tensors)
    odd = write_gguf(tmp_path / "odd.gguf", metadata | {"tokenizer.ggml.pre": "odd"}, tensors)
    assert json.loads(run(odd, odd, "--tokenizer", known, "--max-tokens", 8, "--json"))["kl"] == 0


def test_another_vocabulary_and_an_empty_text_are_refused(tiny_model, tmp_path):
    with pytest.raises(HexinferError, match="different vocabularies"):
        run(saved(tmp_path / "wide", vocab_size=512), tiny_model)
    (text := tmp_path / "empty.txt").touch()
    with pytest.raises(HexinferError, match="fewer than two tokens"):
        run(tiny_model, tiny_model, "--text", text)


def test_logits_need_an_idle_engine(tiny_model):
    with LLM(tiny_model, threads=1) as llm:
        llm.engine.add(llm.engine.prepare("a"))
        with pytest.raises(HexinferError, match="idle engine"):
            llm.engine.logits([1, 2])


def test_rows_that_no_token_uses_are_left_out(tmp_path):
    plain = saved(tmp_path / "plain", vocab_size=512)
    tensors = load_file(plain / "model.safetensors")
    padded = saved(tmp_path / "padded", vocab_size=514)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][[*range(512), 0, 1]]
    save_file(tensors, padded / "model.safetensors")
    (text := tmp_path / "text.txt").write_text(TEXT)
    assert json.loads(run(plain, padded, "--text", text, "--json"))["kl"] == 0
