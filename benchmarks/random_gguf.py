"""A model's shape as a GGUF of random blocks, for timing where no model can be fetched.

    python benchmarks/random_gguf.py {Q4_K_M,Q4_0} OUT.gguf [--shape {3b,moe}]

The shapes are Llama-3.2-3B's, and four layers of Qwen3-30B-A3B's with a smaller vocabulary. Each
tensor has the type that llama-quantize gives it. There is no tokenizer.
"""

import argparse
import math
from typing import NamedTuple

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
HEAD_SIZE = 128
# Where a block's float16 scales lie, and values that make weights of about 0.02.
SCALES = {Type.Q4_0: (0, [4e-3]), Type.Q4_K: (0, [1e-4, 7.5e-4]), Type.Q6_K: (208, [1e-5])}


class Shape(NamedTuple):
    architecture: str
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0

    def matrices(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * HEAD_SIZE, self.kv_heads * HEAD_SIZE
        stack, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        return {
            "attn_q": (queries, self.hidden),
            "attn_k": (keys, self.hidden),
            "attn_v": (keys, self.hidden),
            "attn_output": (self.hidden, queries),
            f"ffn_gate{suffix}": (*stack, self.inner, self.hidden),
            f"ffn_up{suffix}": (*stack, self.inner, self.hidden),
            f"ffn_down{suffix}": (*stack, self.hidden, self.inner),
        }


SHAPES = {
    "3b": Shape("llama", 3072, 8192, 28, 24, 8, 128_256),
    "moe": Shape("qwen3moe", 2048, 768, 4, 32, 4, 32_768, experts=128),
}


def blocks(kind: Type, weights: int) -> np.ndarray:
    """Enough for the largest tensor. The others repeat its first ones."""
    each, size = gguf.GGML_QUANT_SIZES[kind]
    pool = np.random.default_rng(0).integers(0, 256, (100_003, size), np.uint8)
    start, scales = SCALES[kind]
    pool[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return np.tile(pool, (-(-weights // each // len(pool)), 1))


def type_of(mix: str, name: str, layer: int, layers: int) -> Type:
    if mix == "Q4_0":
        return Type.Q4_0
    eighth = layers // 8
    favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if favoured and name.startswith(("attn_v", "ffn_down")) else Type.Q4_K


def write_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.inner)


def write_tensors(writer: gguf.GGUFWriter, shape: Shape, mix: str) -> None:
    table, matrices = (shape.vocabulary, shape.hidden), shape.matrices()
    largest = max(map(math.prod, (table, *matrices.values())))
    pools, random = {kind: blocks(kind, largest) for kind in SCALES}, np.random.default_rng(0)
    norms = dict.fromkeys(("attn_norm", "ffn_norm"), shape.hidden)
    if shape.experts:
        norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), HEAD_SIZE)

    def add(name: str, kind: Type, sizes: tuple[int, ...]) -> None:
        own = pools[kind][: math.prod(sizes) // gguf.GGML_QUANT_SIZES[kind][0]]
        writer.add_tensor(f"{name}.weight", own.reshape(*sizes[:-1], -1), raw_dtype=kind)

    add("token_embd", Type.Q6_K, table)
    writer.add_tensor("output_norm.weight", np.ones(shape.hidden, np.float32))
    for layer in range(shape.layers):
        for name, size in norms.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(size, np.float32))
        for name, sizes in matrices.items():
            add(f"blk.{layer}.{name}", type_of(mix, name, layer, shape.layers), sizes)
        if shape.experts:
            router = random.standard_normal((shape.experts, shape.hidden), np.float32) * 0.02
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mix", choices=("Q4_K_M", "Q4_0"))
    parser.add_argument("path")
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    writer = gguf.GGUFWriter(arguments.path, shape.architecture)
    write_settings(writer, shape)
    write_tensors(writer, shape, arguments.mix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
