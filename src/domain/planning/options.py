"""The engine's options. Each is declared here once, for the library and the command line."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import TypeVar

import attrs

from ..checks import brief, json_mapping, known_names, one_of, real_number, switch, whole_number
from ..dtypes import MODEL_DTYPES, KVDType, Layout
from ..errors import HexinferError
from ..kv_transfer.config import read_transfer_config, role_of
from ..kv_transfer.pairing import DEFAULT_KV_PORT, Address
from ..model.quantization.at_load import METHODS
from ..model.quantization.config import STORED_METHODS
from ..speculation.config import SpeculativeConfig, read_speculative_config
from ..units import parse_bytes

T = TypeVar("T")
_MAX_IMAGES = 100
_Check = Callable[[str, object], object]


def _option(default: T, check: _Check, description: str, *, shown: bool = True) -> T:
    def convert(value: object, field: "attrs.Attribute[object]") -> object:
        return default if value is None else check(field.name, value)

    return attrs.field(  # type: ignore[no-any-return,call-overload,unused-ignore]
        default=default,
        repr=shown,
        converter=attrs.Converter(convert, takes_field=True),
        metadata={"help": description, "check": check},
    )


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | PurePath) or not str(value).strip():
        raise HexinferError(f"{name} must be a string, not {brief(value)}.")
    return str(value)


def _secret(name: str, value: object) -> str:
    """The refusal does not quote it. One that comes from a file often ends in a newline."""
    if not isinstance(value, str) or not value.strip():
        raise HexinferError(f"{name} must be a string that is not empty.")
    return value.strip()


def _choice(choices: Iterable[str], **aliases: str) -> _Check:
    def check(name: str, value: object) -> str:
        # str() lets torch.float16 stand for "float16".
        spelling = one_of(name, str(value).removeprefix("torch."), (*choices, *aliases))
        return str(aliases.get(spelling, spelling))

    return check


def _count(low: int, high: int | None = None) -> _Check:
    return lambda name, value: whole_number(name, value, low, high)


def _size(name: str, value: object) -> int:
    return whole_number(name, parse_bytes(name, value) if isinstance(value, str) else value, 1)


def _fraction(name: str, value: object) -> float:
    return real_number(name, value, 0, 1, above=True)


def _seconds(name: str, value: object) -> float:
    return real_number(name, value, 0, above=True)


def _json_text(name: str, value: object) -> str:
    return json.dumps(json_mapping(name, value))


def _hosts(name: str, value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    hosts = tuple(_text(name, each).strip().lower() for each in listed)
    if bad := [host for host in hosts if set(host) & set("/*@, ")]:
        raise HexinferError(f"{name} lists hosts, such as example.com, and not {brief(bad[0])}.")
    return hosts


def _media_limits(name: str, value: object) -> str:
    """vLLM's other kinds of media are never taken, whatever their limit."""
    limits = json_mapping(name, value)
    known_names(f"key of {name}", limits, ("image", "video", "audio"))
    return json.dumps({kind: whole_number(f"{name}: {kind}", n, 0) for kind, n in limits.items()})


def _addresses(name: str, value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(str(Address.parse(name, each)) for each in listed))


@attrs.define(frozen=True, kw_only=True)
class EngineOptions:
    """Keywords of `LLM` and, with dashes, flags. None always means the default."""

    tokenizer: str | None = _option(
        None, _text, "A hub name, folder or GGUF file whose tokenizer replaces the model's."
    )
    revision: str | None = _option(None, _text, "A branch, tag or commit of a hub model.")
    download_dir: str | None = _option(None, _text, "Where hub models are cached.")
    hf_overrides: str | None = _option(
        None, _json_text, "Keys that replace those of config.json, as a dict or as JSON."
    )
    runner: str = _option(
        "auto",
        _choice(("auto", "generate", "pooling")),
        "auto, generate, or pooling to embed or score text. The model's files decide.",
    )
    convert: str = _option(
        "auto",
        _choice(("auto", "embed", "classify"), none="auto"),
        "auto, embed, or classify for a reranker: what a pooling model gives.",
    )
    pooler_config: str | None = _option(
        None, _json_text, "Pooling settings that replace the model's, as a dict or as JSON."
    )
    load_format: str = _option(
        "auto",
        _choice(("auto", "dummy"), safetensors="auto", gguf="auto"),
        "auto, or dummy for seeded random weights.",
    )
    device: str = _option("auto", _text, "auto, cuda, xpu, cpu, reference, or a plugin's name.")
    dtype: str = _option(
        "auto",
        _choice(("auto", *MODEL_DTYPES), half="float16", float="float32"),
        "The weights' dtype: auto, float32, float16 or bfloat16.",
    )
    quantization: str | None = _option(
        None,
        _choice(dict.fromkeys((*METHODS, *STORED_METHODS)), awq_marlin="awq", gptq_marlin="gptq"),
        "w8a8, w4a8 or fp8 quantises a float checkpoint at load. A quantised one needs no flag.",
    )
    quantize_lm_head: bool = _option(
        False, switch, "Quantise the output head at load, where it would stay float."
    )
    kv_cache_dtype: str = _option(
        "auto",
        _choice(("auto", *KVDType), fp8="fp8_e4m3"),
        "auto, float32, float16, bfloat16, fp8, fp8_e5m2, int8_per_token_head, turboquant_k8v4, "
        "turboquant_4bit_nc, turboquant_k3v4_nc or turboquant_3bit_nc.",
    )
    kv_cache_layout: str | None = _option(None, _choice(Layout), "NHD or HND.")
    attention_backend: str | None = _option(None, _text, "One of the device's attention backends.")
    linear_backend: str = _option("auto", _text, "auto, native or onednn.")
    block_size: int = _option(16, _count(1, 4096), "Tokens in a block of the KV cache.")
    max_model_len: int | None = _option(
        None, _count(2), "The longest prompt plus answer. By default, what fits the cache."
    )
    max_num_seqs: int | None = _option(None, _count(1, 65_536), "The most sequences in a step.")
    max_num_batched_tokens: int | None = _option(
        None, _count(1, 1 << 20), "The most tokens in a step. Longer prompts run in chunks."
    )
    gpu_memory_utilization: float | None = _option(
        None, _fraction, "The share of memory to use: by default 0.92 on a GPU and 0.5 on a CPU."
    )
    kv_cache_memory_bytes: int | None = _option(
        None, _size, "The KV cache's size, such as 2GiB, in place of a share of memory."
    )
    enable_prefix_caching: bool = _option(True, switch, "Reuse the cache of a repeated prefix.")
    enable_prompt_embeds: bool = _option(
        False, switch, "Accept prompt embeddings, and ranges of tokens that attend both ways."
    )
    enable_lora: bool = _option(False, switch, "Let each request name a LoRA adapter.")
    max_loras: int = _option(4, _count(1, 256), "The most adapters in a step.")
    max_lora_rank: int = _option(16, _count(1, 1024), "The highest rank that an adapter may have.")
    max_cpu_loras: int | None = _option(
        None, _count(1), "Idle adapters to keep in the host's memory. By default, max_loras."
    )
    language_model_only: bool = _option(
        False, switch, "Load no vision encoder, and take no images."
    )
    mmproj: str | None = _option(
        None, _text, "A GGUF model's vision file. By default, the one beside it."
    )
    limit_mm_per_prompt: str | None = _option(
        None, _media_limits, f'The most images in a prompt. By default {{"image": {_MAX_IMAGES}}}.'
    )
    mm_processor_kwargs: str | None = _option(
        None, _json_text, "Keys that replace the image processor's, as a dict or as JSON."
    )
    max_image_bytes: int = _option(20 << 20, _size, "The largest image file, such as 20MiB.")
    max_image_pixels: int = _option(1 << 26, _count(1), "The most pixels in an image.")
    encoder_cache_bytes: int = _option(
        512 << 20, _size, "Host memory for the embeddings of images, such as 1GiB."
    )
    allowed_media_domains: tuple[str, ...] = _option(
        (), _hosts, "Hosts that images may be fetched from. By default, none."
    )
    allowed_local_media_path: str | None = _option(
        None,
        lambda name, value: None if value == "" else _text(name, value),
        "A folder whose images requests may name. By default, none.",
    )
    speculative_config: SpeculativeConfig | None = _option(  # noqa: RUF009
        None,
        read_speculative_config,
        'Speculative decoding: ngram, mtp, or JSON such as {"model": "NAME"}.',
    )
    enforce_eager: bool = _option(False, switch, "Never capture device graphs.")
    tensor_parallel_size: int = _option(1, _count(1, 1024), "Devices to split the model over.")
    enable_expert_parallel: bool = _option(
        False, switch, "Give each of those devices whole experts, and not a part of every one."
    )
    pipeline_parallel_size: int = _option(
        1,
        _count(1, 128),
        "Stages to deal the layers out to. Each has tensor_parallel_size devices.",
    )
    data_parallel_size: int = _option(
        1, _count(1, 1024), "Replicas that serve starts behind one address."
    )
    threads: int | None = _option(
        None, _count(1, 1024), "CPU threads. By default, one for each usable physical core."
    )
    seed: int | None = _option(
        None, _count(0, 2**64 - 1), "Seeds dummy weights, and requests with no seed of their own."
    )
    kv_role: str | None = _option(
        None,
        _choice(("prefill", "decode")),
        "prefill or decode: one half of a disaggregated pair.",
    )
    kv_transfer_config: str | None = _option(
        None, read_transfer_config, 'As JSON: {"kv_connector": "NixlConnector"} moves KV with NIXL.'
    )
    kv_host: str = _option("127.0.0.1", _text, "The address at which a prefill server sends KV.")
    kv_port: int = _option(DEFAULT_KV_PORT, _count(0, 65535), "Its port. 0 takes a free one.")
    kv_peers: tuple[str, ...] = _option(
        (), _addresses, "For decode, each prefill's HOST:PORT. For prefill, each decode's HOST."
    )
    kv_secret: str | None = _option(
        None,
        _secret,
        "What peers must prove to pair. For serve, by default HEXINFER_KV_SECRET or the API keys.",
        shown=False,
    )
    kv_lease: float = _option(60.0, _seconds, "Seconds that a prefill server holds unclaimed KV.")

    def __attrs_post_init__(self) -> None:
        if self.kv_transfer_config:
            object.__setattr__(self, "kv_role", role_of(self.kv_transfer_config, self.kv_role))
        if self.kv_role == "decode" and not self.kv_peers:
            raise HexinferError(
                "--kv-role decode needs --kv-peers: each prefill server's --kv-host and --kv-port, "
                "as HOST:PORT."
            )
        if self.kv_role and self.data_parallel_size > 1:
            raise HexinferError(
                "--data-parallel-size does not work with --kv-role. Start each server by itself, "
                "and list them all for `hexinfer route`."
            )
        if self.kv_role and self.pipeline_parallel_size > 1:
            raise HexinferError(
                "--pipeline-parallel-size does not work with --kv-role. Use --tensor-parallel-size."
            )
        for name in ("peers", "secret"):
            if getattr(self, f"kv_{name}") and not self.kv_role:
                raise HexinferError(f"--kv-{name} needs --kv-role prefill or decode.")
        for name in ("kv_host", "kv_port", "kv_lease"):
            given = getattr(self, name) != attrs.fields_dict(EngineOptions)[name].default
            if given and self.kv_role != "prefill":
                raise HexinferError(f"--{name.replace('_', '-')} is only for --kv-role prefill.")

    @property
    def world_size(self) -> int:
        """The ranks of one engine."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def max_images(self) -> int:
        limit: int = json.loads(self.limit_mm_per_prompt or "{}").get("image", _MAX_IMAGES)
        return 0 if self.language_model_only else limit

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> "EngineOptions":
        known_names("engine option", keywords, attrs.fields_dict(cls))
        return cls(**keywords)  # type: ignore[arg-type]  # the converters check each value
