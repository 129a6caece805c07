"""A damaged or foreign file is refused by its cause."""

import random
import struct
import tracemalloc

import numpy as np
import pytest

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.adapters.io.gguf import Conversion, GGUFModel
from hexinfer.domain import DType
from hexinfer.models.registry import read_architecture
from hexinfer.wiring import plan_model
from support.gguf_files import FIXTURES, Type, llama, write_gguf

METADATA, TENSORS = llama(width=32)
NORM = np.ones(32, np.float32)
REFERENCE = EngineOptions(device="reference")


def refused(path, cause):
    with pytest.raises(HexinferError, match=cause):
        LLM(path, device="reference", max_num_seqs=1, max_num_batched_tokens=8)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported. These are: bert, deepseek2"),
        ({"general.type": "adapter"}, "no language model"),
        ({"llama.block_count": 2}, "1 of 2 blocks"),
        ({"llama.context_length": None}, "llama has no context_length"),
        ({"llama.feed_forward_length": 96}, "settings do not fit blk.0.ffn_gate"),
        ({"llama.attention.key_length": 1 << 30}, "key_length must be a whole number from 1 to"),
        ({"llama.attention.causal": False}, "only causal models"),
        ({"llama.rope.dimension_count": 4}, "dimension_count must be the head's size"),
        ({"llama.rope.scaling.type": "other"}, "scaling.type must be one of"),
        ({"tokenizer.ggml.model": "rwkv"}, "unknown tokenizer 'rwkv'.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, "'default', a pre-tokenizer"),
        ({"tokenizer.ggml.merges": ["a q"]}, "makes no token"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must list 260"),
        ({"tokenizer.ggml.eos_token_id": 260}, "eos_token_id must be a whole number from 0 to 259"),
    ],
)
def test_a_setting_that_cannot_run_is_named(tmp_path, changes, cause):
    refused(write_gguf(tmp_path / "m.gguf", METADATA | changes, TENSORS), cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("output.weight", (np.zeros((2, 66), np.uint8), Type.TQ2_0), "has the type TQ2_0"),
        ("blk.0.ffn_up_exps.weight", NORM, "has the tensor 'blk.0.ffn_up_exps.weight'"),
        ("blk.0.ffn_up.scale", NORM, "has the tensor 'blk.0.ffn_up.scale'"),
        ("blk.0.ffn_norm.weight", None, "no tensor for model.layers.0.post_attention_layernorm"),
        ("blk.0.attn_norm.weight", 0 * NORM, "damaged: blk.0.attn_norm.weight is all zeros"),
    ],
)
def test_a_tensor_that_cannot_run_is_named(tmp_path, name, tensor, cause):
    tensors = {key: each for key, each in (TENSORS | {name: tensor}).items() if each is not None}
    refused(write_gguf(tmp_path / "m.gguf", METADATA, tensors), cause)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "no GGUF file"),
        (lambda data: b"<!doctype html>", "no GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:4] + b"\1" + data[5:], "version 1"),
        (
            lambda data: data[:8] + struct.pack("<Q", 1 << 40) + data[16:],
            "1,099,511,627,776 tensors",
        ),
        (lambda data: data[:900], "truncated or damaged"),
        (lambda data: data[:-100], "truncated or damaged: its tensors need"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    path = write_gguf(tmp_path / "m.gguf", METADATA, TENSORS)
    path.write_bytes(damage(path.read_bytes()))
    refused(path, cause)


def test_a_vocabulary_alone_is_no_model(tmp_path):
    refused(write_gguf(tmp_path / "m.gguf", METADATA), "has no weights.*--tokenizer")


def mutated(data, header, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at, kind = rng.randrange(header), rng.random()
        if kind < 0.5:
            data[at] = rng.choice([0, 1, 8, 9, 255, rng.randrange(256), data[at] ^ 1])
        elif kind < 0.9:
            data[at : at + 4] = struct.pack("<I", rng.choice([0, 1 << 31, 2**32 - 1, 1 << 20]))
        else:
            del data[at : at + rng.choice([1, 8, len(data)])]
            break
    return data


def read_all(path):
    model = GGUFModel(str(path))
    read_architecture(model.config(), {}, {})
    model.generation_config()
    if tokenizer := model.tokenizer():
        tokenizer.decode(tokenizer.encode("ab é<s>", add_special_tokens=True))
    checkpoint = model.checkpoint()
    for name in checkpoint.names:
        checkpoint.read(name, (), DType.FLOAT32)


@pytest.mark.parametrize("name", ["with-tokenizer", "deepseek_v32", "phi3"])
def test_any_damage_to_a_header_is_read_or_refused_in_little_memory(tmp_path, name, rounds=80):
    write_gguf(tmp_path / "with-tokenizer.gguf", METADATA, TENSORS)
    original = (tmp_path if name == "with-tokenizer" else FIXTURES) / f"{name}.gguf"
    data, path, rng, refusals = original.read_bytes(), tmp_path / "m.gguf", random.Random(0), 0
    header = data.rindex(b".weight")
    read_all(original)
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(mutated(data, header + 40, rng))
            try:
                read_all(path)
            except HexinferError:
                refusals += 1
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert rounds / 2 < refusals < rounds


OURS = Conversion("qwen2", "Qwen2ForCausalLM", permuted=False)


def test_a_plugin_adds_an_architecture(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "ours-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ours\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[hexinfer.gguf]\nours = {__name__}:OURS\n")
    monkeypatch.syspath_prepend(info.parent)
    metadata = {key.replace("llama.", "ours."): value for key, value in METADATA.items()}
    path = write_gguf(tmp_path / "m.gguf", metadata | {"general.architecture": "ours"}, TENSORS)
    assert plan_model(path, REFERENCE).model.architecture == "Qwen2ForCausalLM"
