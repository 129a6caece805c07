"""vLLM's engine keywords that are no options here: ignored where that is harmless, or refused."""

from collections.abc import Mapping
from typing import TypedDict

import attrs

from ..domain import EngineOptions, HexinferError
from ..domain.checks import brief, one_of


class IgnoredKeywords(TypedDict, total=False):
    """They tune how vLLM runs, or permit something, and change no answer."""

    async_scheduling: bool | None
    code_revision: str | None
    compilation_config: object
    cpu_offload_gb: float | None
    disable_async_output_proc: bool | None
    disable_cascade_attn: bool | None
    disable_custom_all_reduce: bool | None
    disable_log_requests: bool | None
    disable_log_stats: bool | None
    disable_mm_preprocessor_cache: bool | None
    enable_chunked_prefill: bool | None
    enable_log_requests: bool | None
    fully_sharded_loras: bool | None
    long_prefill_token_threshold: int | None
    lora_extra_vocab_size: int | None
    max_logprobs: int | None
    max_parallel_loading_workers: int | None
    max_seq_len_to_capture: int | None
    mm_processor_cache_gb: float | None
    num_scheduler_steps: int | None
    prefix_caching_hash_algo: str | None
    safetensors_load_strategy: str | None
    skip_tokenizer_init: bool | None
    swap_space: float | None
    task: str | None
    """vLLM's older way to say `runner` and `convert`, which it is read as."""
    trust_remote_code: bool | None
    use_tqdm_on_load: bool | None


_IN_CONFIG = "Put it in hf_overrides."
_OWN_PARAMS = "Pass SamplingParams with each call."
_LEAVE_OUT = "Leave it out."
# The values that ask for what happens anyway, as None does, and the cure for any other.
REFUSED: Mapping[str, tuple[tuple[object, ...], str]] = {
    "calculate_kv_scales": ((False,), "The checkpoint's own scales are used."),
    "config_format": (("auto", "hf"), "Use the model's Hugging Face files."),
    "disable_sliding_window": ((False,), "Set max_model_len to the window."),
    "distributed_executor_backend": (("mp", "uni"), "For several hosts, use torchrun."),
    "enable_sleep_mode": ((False,), "close() releases the memory."),
    "generation_config": (("auto",), _OWN_PARAMS),
    "hf_token": ((True,), "Set HF_TOKEN."),
    "logits_processors": (([],), "Use logit_bias, allowed_token_ids or structured_outputs."),
    "logprobs_mode": (("raw_logprobs",), "Log-probabilities are the model's own."),
    "lora_dtype": (("auto",), "Adapters take the model's dtype."),
    "model_impl": (("auto", "vllm"), _LEAVE_OUT),
    "num_gpu_blocks_override": ((), "Set kv_cache_memory_bytes."),
    "override_generation_config": (({},), _OWN_PARAMS),
    "rope_scaling": (({},), _IN_CONFIG),
    "rope_theta": ((), _IN_CONFIG),
    "scheduling_policy": (("fcfs",), "Requests take turns."),
    "structured_outputs_config": (({},), "Set each request's StructuredOutputsParams."),
    "tokenizer_mode": (("auto", "hf"), "The model's tokenizer.json is used."),
    "tokenizer_revision": ((), "Name a folder that has it in tokenizer."),
}
_TASKS: Mapping[str, Mapping[str, str]] = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"},
    "score": {"runner": "pooling"},
}


def read_options(keywords: Mapping[str, object]) -> EngineOptions:
    own = attrs.fields_dict(EngineOptions)
    foreign = (IgnoredKeywords.__optional_keys__ | REFUSED.keys()) - own.keys()
    for name in sorted(foreign & REFUSED.keys() & keywords.keys()):
        neutral, cure = REFUSED[name]
        if keywords[name] is not None and keywords[name] not in neutral:
            raise HexinferError(f"vLLM's {name}={brief(keywords[name])} is not supported. {cure}")
    given = {name: value for name, value in keywords.items() if name not in foreign}
    for name, value in _TASKS[one_of("task", keywords.get("task") or "auto", _TASKS)].items():
        given[name] = value if given.get(name) in (None, "auto") else given[name]
    options = EngineOptions.from_keywords(given)
    if options.data_parallel_size > 1:
        raise HexinferError("data_parallel_size is only for `hexinfer serve`. Leave it out here.")
    return options
