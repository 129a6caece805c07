"""A model's shape as a GGUF of random blocks, for timing where no model can be fetched.

    python benchmarks/random_gguf.py {Q4_K_M,Q4_0} OUT.gguf [--shape {3b,moe,hybrid,windowed}]

The shapes are in gguf_shapes.py. Each tensor has the type that llama-quantize gives it, and
weights of about 0.02, as transformers starts a model with. There is no tokenizer.
"""

import argparse
import math

import gguf
import numpy as np
from gguf_shapes import SHAPES, Shape

Type = gguf.GGMLQuantizationType
# Where a block's float16 scales lie, and their values.
SCALES = {Type.Q4_0: (0, [4e-3]), Type.Q4_K: (0, [1.2e-4, 9e-4]), Type.Q6_K: (208, [1.5e-5])}
FLOATS = {"ffn_gate_inp": Type.F32, "ssm_conv1d": Type.F32, "per_layer_model_proj": Type.BF16}
FAVOURED = ("attn_v", "attn_qkv", "ffn_down")
DISTINCT_BLOCKS = 100_003  # a prime, so that no two rows or experts begin alike


def blocks(kind: Type, weights: int, random: np.random.Generator) -> np.ndarray:
    """Enough for so many weights, from any of the distinct blocks on."""
    each, size = gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(0, 256, (DISTINCT_BLOCKS, size), np.uint8)
    start, scales = SCALES[kind]
    pool[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    if kind == Type.Q4_K:
        # A group's minimum equals its scale, which centres its weights on zero.
        pool[:, 8:12], pool[:, 12:16] = pool[:, 4:8], pool[:, 12:16] % 16 * 17
    return np.tile(pool, (weights // each // len(pool) + 2, 1))


def type_of(mix: str, shape: Shape, stem: str, layer: int) -> Type:
    if stem in FLOATS:
        return FLOATS[stem]
    if stem == "output" or (stem.endswith("token_embd") and "output.weight" not in shape.outer):
        return Type.Q6_K
    if mix == "Q4_0":
        return Type.Q4_0
    depth = len(shape.layers)
    favoured = layer < depth // 8 or layer >= 7 * depth // 8 or (layer - depth // 8) % 3 == 2
    return Type.Q6_K if favoured and stem.startswith(FAVOURED) else Type.Q4_K


def write_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in shape.settings.items():
        adders[type(value)](f"{shape.architecture}.{key}", value)
    writer.add_block_count(len(shape.layers))
    writer.add_vocab_size(shape.outer["token_embd.weight"][0])
    writer.add_tokenizer_model("no_vocab")


def write_tensors(writer: gguf.GGUFWriter, shape: Shape, mix: str) -> None:
    random = np.random.default_rng(0)
    tensors = [("", 0, *each) for each in shape.outer.items()] + [
        (f"blk.{index}.", index, *each)
        for index, layer in enumerate(shape.layers)
        for each in layer.items()
    ]
    largest = max(math.prod(given) for *_, given in tensors if isinstance(given, tuple))
    pools = {kind: blocks(kind, largest, random) for kind in SCALES}

    def matrix(kind: Type, sizes: tuple[int, ...]) -> np.ndarray:
        if kind not in pools:
            return gguf.quantize(random.standard_normal(sizes, np.float32) * 0.02, kind)
        # A gate that equalled its up would push every token one way, and so to the same experts.
        own = pools[kind][random.integers(DISTINCT_BLOCKS) :]
        return own[: math.prod(sizes) // gguf.GGML_QUANT_SIZES[kind][0]].reshape(*sizes[:-1], -1)

    for prefix, layer, name, given in tensors:
        if isinstance(given, tuple):
            kind = type_of(mix, shape, name.removesuffix(".weight"), layer)
            writer.add_tensor(prefix + name, matrix(kind, given), raw_dtype=kind)
        else:
            writer.add_tensor(prefix + name, given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mix", choices=("Q4_K_M", "Q4_0"))
    parser.add_argument("path")
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument("--layers", type=int, help="Only the first so many of the 3b shape's.")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]()
    shape = shape._replace(layers=shape.layers[: arguments.layers])
    writer = gguf.GGUFWriter(arguments.path, shape.architecture)
    write_settings(writer, shape)
    write_tensors(writer, shape, arguments.mix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
