"""What llama.cpp's converter does to each family's vision encoder, as data to undo it from."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from ....domain.json_fields import Fields
from .conversion import Config
from .header import Stored


class Sides(NamedTuple):
    """What the settings of the whole model are made from."""

    keys: Fields
    """Those of `clip.vision`."""
    tensors: Mapping[str, Stored]
    text: Fields
    """The language model's config."""
    metadata: Fields
    """The keys of the language model's architecture."""

    @property
    def side(self) -> int:
        return self.keys.count("image_size") // self.keys.count("patch_size")


class Settings(NamedTuple):
    vision: Config
    processor: Config
    whole: Config
    text: Config


@attrs.frozen(kw_only=True)
class Projector:
    models: Mapping[str, tuple[str, str]]
    """By the language model's `model_type`, the whole model's and its class."""
    settings: Callable[[Sides], Settings]
    tokens: Mapping[str, tuple[str, ...]]
    """Keys of the config, each with the texts that its token may have."""
    layers: str
    layer_names: Mapping[str, str]
    outer_names: Mapping[str, str]
    """Under `model`. A name with its last word is looked up first."""


def _idefics3(file: Sides) -> Settings:
    keys, tile = file.keys, file.keys.count("image_size")
    sizes: Config = {
        "size": {"longest_edge": keys.count("preproc_image_size", 4 * tile)},
        "max_image_size": {"longest_edge": tile},
    }
    return Settings({}, sizes, {"scale_factor": keys.count("projector.scale_factor", 2)}, {})


def _gemma3(file: Sides) -> Settings:
    size = dict.fromkeys(("height", "width"), file.keys.count("image_size"))
    tokens = (file.side // file.keys.count("projector.scale_factor", 4)) ** 2
    return Settings({}, {"size": size}, {"mm_tokens_per_image": tokens}, {})


def _gemma4(file: Sides) -> Settings:
    heads, table = file.keys.count("attention.head_count"), file.tensors["v.position_embd.weight"]
    size = file.tensors["v.blk.0.attn_q.weight"].shape[0] // heads
    vision: Config = {
        "head_dim": size,
        "num_key_value_heads": file.tensors["v.blk.0.attn_k.weight"].shape[0] // max(size, 1),
        "rms_norm_eps": file.keys.number("attention.layer_norm_epsilon", 1e-6),
        "pooling_kernel_size": file.keys.count("projector.scale_factor", 3),
        "position_embedding_size": table.shape[-2:][0],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    # No file says so. Of the published models, it is those with no per-layer embeddings.
    both_ways = None if file.text.raw("hidden_size_per_layer_input") else "vision"
    return Settings(vision, {}, {}, {"use_bidirectional_attention": both_ways})


def _qwen3_5(file: Sides) -> Settings:
    keys, deep = file.keys, file.keys.raw("is_deepstack_layers")
    if isinstance(deep, list) and any(deep):
        raise keys.refusal("is_deepstack_layers", "must all be false")
    vision: Config = {
        "depth": keys.count("block_count"),
        "num_heads": keys.count("attention.head_count"),
        "spatial_merge_size": keys.count("spatial_merge_size", 2),
        "num_position_embeddings": file.side**2,
    }
    # No file has these, so they are as in every published model.
    processor: Config = {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    sections = list(file.metadata.counts("rope.dimension_sections")[:3]) or None
    rope = {**file.text.section("rope_parameters"), "mrope_section": sections}
    return Settings(vision, processor, {}, {"rope_parameters": rope})


def _siglip_names(tower: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }


_ATTENTION = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
_SIGLIP = _ATTENTION | {
    "attn_out": "self_attn.out_proj",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_CLIPPED = (
    _ATTENTION
    | {"attn_out": "self_attn.o_proj"}
    | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
)

PROJECTORS = {
    "idefics3": Projector(
        models={"llama": ("idefics3", "Idefics3ForConditionalGeneration")},
        settings=_idefics3,
        tokens={"image_token_id": ("<image>",)},
        layers="vision_model.encoder.layers",
        layer_names=_SIGLIP,
        outer_names=_siglip_names("vision_model")
        | {"mm.model.fc": "connector.modality_projection.proj"},
    ),
    "gemma3": Projector(
        models={"gemma3_text": ("gemma3", "Gemma3ForConditionalGeneration")},
        settings=_gemma3,
        tokens={
            "boi_token_id": ("<start_of_image>",),
            "eoi_token_id": ("<end_of_image>",),
            # Many files' vocabularies end just before it. Its own embedding is never read.
            "image_token_id": ("<image_soft_token>", "<pad>"),
        },
        layers="vision_tower.encoder.layers",
        layer_names=_SIGLIP,
        outer_names=_siglip_names("vision_tower")
        | {
            "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        },
    ),
    "gemma4v": Projector(
        models={"gemma4_text": ("gemma4", "Gemma4ForConditionalGeneration")},
        settings=_gemma4,
        tokens={
            "boi_token_id": ("<|image>",),
            "eoi_token_id": ("<image|>",),
            "image_token_id": ("<|image|>",),
        },
        layers="vision_tower.encoder.layers",
        layer_names=_CLIPPED
        | {f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in _CLIPPED.items()}
        | {
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            "ln1": "input_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
        outer_names={
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        },
    ),
    "qwen3vl_merger": Projector(
        models={
            "qwen3_5_text": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
            "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        },
        settings=_qwen3_5,
        tokens={
            "vision_start_token_id": ("<|vision_start|>",),
            "vision_end_token_id": ("<|vision_end|>",),
            "image_token_id": ("<|image_pad|>",),
        },
        layers="visual.blocks",
        layer_names={
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ln1": "norm1",
            "ln2": "norm2",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
        },
        outer_names={
            "v.patch_embd": "visual.patch_embed.proj",
            "v.position_embd": "visual.pos_embed",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        },
    ),
}
