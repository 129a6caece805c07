"""Llama-3.2-3B's shape as a GGUF of random blocks, for timing where no model can be fetched.

    python benchmarks/random_gguf.py {Q4_K_M,Q4_0} OUT.gguf

Each tensor has the type that llama-quantize gives it. There is no tokenizer.
"""

import argparse

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, VOCABULARY = 3072, 8192, 28, 24, 8, 128256
KV = HIDDEN // HEADS * KV_HEADS
SHAPES = {
    "attn_q": (HIDDEN, HIDDEN),
    "attn_k": (KV, HIDDEN),
    "attn_v": (KV, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN),
    "ffn_gate": (INNER, HIDDEN),
    "ffn_up": (INNER, HIDDEN),
    "ffn_down": (HIDDEN, INNER),
}
# Where a block's float16 scales lie, and values that make weights of about 0.02.
SCALES = {Type.Q4_0: (0, [4e-3]), Type.Q4_K: (0, [1e-4, 7.5e-4]), Type.Q6_K: (208, [1e-5])}


def blocks(kind: Type) -> np.ndarray:
    """Enough for the largest tensor. The others repeat its first ones."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    pool = np.random.default_rng(0).integers(0, 256, (HIDDEN * 1024 // weights, size), np.uint8)
    start, scales = SCALES[kind]
    pool[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return np.tile(pool, (-(-VOCABULARY // 1024), 1))


def type_of(mix: str, name: str, layer: int) -> Type:
    if mix == "Q4_0":
        return Type.Q4_0
    eighth = LAYERS // 8
    favoured = layer < eighth or layer >= 7 * LAYERS // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if favoured and name in ("attn_v", "ffn_down") else Type.Q4_K


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mix", choices=("Q4_K_M", "Q4_0"))
    parser.add_argument("path")
    arguments = parser.parse_args()
    writer = gguf.GGUFWriter(arguments.path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(HIDDEN // HEADS)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    pools = {kind: blocks(kind) for kind in SCALES}

    def add(name: str, kind: Type, outputs: int, inputs: int) -> None:
        own = pools[kind][: outputs * inputs // gguf.GGML_QUANT_SIZES[kind][0]]
        writer.add_tensor(f"{name}.weight", own.reshape(outputs, -1), raw_dtype=kind)

    add("token_embd", Type.Q6_K, VOCABULARY, HIDDEN)
    ones = np.ones(HIDDEN, np.float32)
    writer.add_tensor("output_norm.weight", ones)
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, shape in SHAPES.items():
            add(f"blk.{layer}.{name}", type_of(arguments.mix, name, layer), *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
