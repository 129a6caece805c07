"""The keywords of `LLM` and `EngineArgs`, as a type checker and a flag parser see them."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from ..domain.speculation.config import SpeculativeConfig
from .vllm_keywords import IgnoredKeywords

if TYPE_CHECKING:
    import torch

_Path = str | os.PathLike[str]


class EngineKeywords(IgnoredKeywords, total=False):
    """What each field of `EngineOptions` accepts. A test keeps the two in step."""

    tokenizer: _Path | None
    revision: str | None
    download_dir: _Path | None
    hf_overrides: Mapping[str, object] | str | None
    runner: str | None
    convert: str | None
    pooler_config: Mapping[str, object] | str | None
    load_format: str | None
    device: str | None
    dtype: "str | torch.dtype | None"
    quantization: str | None
    quantize_lm_head: bool | None
    kv_cache_dtype: "str | torch.dtype | None"
    kv_cache_layout: str | None
    attention_backend: str | None
    linear_backend: str | None
    block_size: int | None
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    gpu_memory_utilization: float | None
    kv_cache_memory_bytes: int | str | None
    enable_prefix_caching: bool | None
    enable_prompt_embeds: bool | None
    enable_lora: bool | None
    max_loras: int | None
    max_lora_rank: int | None
    max_cpu_loras: int | None
    language_model_only: bool | None
    mmproj: _Path | None
    limit_mm_per_prompt: Mapping[str, int] | str | None
    mm_processor_kwargs: Mapping[str, object] | str | None
    max_image_bytes: int | str | None
    max_image_pixels: int | None
    encoder_cache_bytes: int | str | None
    allowed_media_domains: Sequence[str] | None
    allowed_local_media_path: _Path | None
    speculative_config: SpeculativeConfig | Mapping[str, object] | str | None
    enforce_eager: bool | None
    tensor_parallel_size: int | None
    enable_expert_parallel: bool | None
    pipeline_parallel_size: int | None
    data_parallel_size: int | None
    threads: int | None
    seed: int | None
    kv_role: str | None
    kv_transfer_config: Mapping[str, object] | str | None
    kv_host: str | None
    kv_port: int | None
    kv_peers: Sequence[str] | None
    kv_secret: str | None
    kv_lease: float | None


_FLAG_TYPES: dict[object, type] = {
    bool: bool,
    int: int,
    int | None: int,
    float: float,
    float | None: float,
    tuple[str, ...]: list[str],
}
_TEXT_SIZES = ("kv_cache_memory_bytes", "max_image_bytes", "encoder_cache_bytes")


def flag_type(option: "attrs.Attribute[object]") -> type:
    """What a command line reads an option as, before the option's own check."""
    return str if option.name in _TEXT_SIZES else _FLAG_TYPES.get(option.type, str)
