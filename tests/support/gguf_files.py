"""GGUF files that the `gguf` package writes, and decodes as the oracle."""

from pathlib import Path

import gguf
import numpy as np
from tokenizers import pre_tokenizers

from support.models import CHAT_TEMPLATE

FIXTURES = Path(__file__).parents[1] / "data" / "gguf"
Type = gguf.GGMLQuantizationType

BYTE_TOKENS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *("<s>", "</s>", "<|im_end|>", "ab"),
    ],
    "tokenizer.ggml.token_type": [*[1] * 256, 3, 3, 3, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


def write_gguf(path, metadata, tensors=None, **options):
    """A tensor is a float32 array, or its blocks and their type. A key of None is left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(name, shape, seed=0, largest=0.3):
    """Any bytes are a block. These are some whose weights are all below `largest`."""
    kind, random = Type[name], np.random.default_rng(seed)
    if name in ("F32", "F16", "BF16"):
        return gguf.quantize(random.normal(0, 0.05, shape).astype(np.float32), kind), kind
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (256, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    usable = blocks[peaks < largest]
    assert len(usable) > 2
    chosen = random.integers(0, len(usable), (*shape[:-1], shape[-1] // weights))
    return usable[chosen].reshape(*shape[:-1], -1), kind


def decoded(tensors):
    return {
        name: gguf.dequantize(*each) if isinstance(each, tuple) else each
        for name, each in tensors.items()
    }


def read_gguf(path):
    """What `write_gguf` takes."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    return fields, {each.name: (each.data, each.tensor_type) for each in reader.tensors}


def qwen3_5():
    """Two key heads and six value heads of the real size, which llama.cpp stores in three tiles."""
    metadata, tensors = read_gguf(FIXTURES / "qwen3_5_text.gguf")
    sizes = {"state_size": 128, "time_step_rank": 6, "inner_size": 768}
    metadata |= {f"qwen35.ssm.{name}": size for name, size in sizes.items()}
    random = np.random.default_rng(0)
    floats = {"ssm_conv1d.weight": (1280, 4), "ssm_dt.bias": 6, "ssm_norm.weight": 128}
    own = {name: random.normal(0, 1, shape).astype(np.float32) for name, shape in floats.items()}
    own |= {
        "ssm_a": -random.uniform(0.1, 1, 6).astype(np.float32),
        "ssm_beta_alpha.weight": random_blocks("F32", (12, 32)),
        "attn_qkv_gate.weight": random_blocks("Q5_0", (2048, 32)),
        "ssm_out.weight": random_blocks("Q4_K", (32, 768)),
    }
    return metadata, tensors | {f"blk.0.{name}": tensor for name, tensor in own.items()}


def llama(types=("Q8_0",), *, width=256, tied=False):
    """The metadata and tensors of a model of one layer. Its matrices take the types in turn."""
    metadata = BYTE_TOKENS | {
        "llama.block_count": 1,
        "llama.context_length": 128,
        "llama.embedding_length": width,
        "llama.feed_forward_length": 2 * width,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    shapes = {
        "token_embd": (260, width),
        "blk.0.attn_q": (width, width),
        "blk.0.attn_k": (width // 2, width),
        "blk.0.attn_v": (width // 2, width),
        "blk.0.attn_output": (width, width),
        "blk.0.ffn_gate": (2 * width, width),
        "blk.0.ffn_up": (2 * width, width),
        "blk.0.ffn_down": (width, 2 * width),
        **({} if tied else {"output": (260, width)}),
    }
    tensors = {
        f"{name}.weight": random_blocks(types[seed % len(types)], shape, seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[f"{name}.weight"] = np.linspace(0.5, 1.5, width, dtype=np.float32)
    return metadata, tensors
