"""What a model's sentence-transformers files say, as more keys of its `config.json`."""

import json
from collections.abc import Callable
from pathlib import Path

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.model.pooling import POOLER_CONFIG
from . import folder as files
from .weight_files import inside

Locate = Callable[[str], Path]
"""Where a file of the model is, fetched if it exists."""

# Only these can run as pooling models, so no other waits for the hub to say what files it has.
_MODEL_TYPES = ("bert", "xlm-roberta", "qwen3")
_CHAINS = (
    ["Transformer"],
    ["Transformer", "LogitScore"],
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
)
_MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_MODE_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}
_SIGMOIDS = {"Sigmoid": True, "Identity": False}


def with_pooler_config(config: Fields, locate: Locate) -> Fields:
    if config.raw("model_type") not in _MODEL_TYPES:
        return config
    modules = _modules(locate("modules.json"))
    names = config.texts("architectures")
    if not modules and config["model_type"] == "qwen3" and names in ((), ("Qwen3ForCausalLM",)):
        return config

    def read(name: str) -> Fields:
        return Fields(files.read_json(locate(name)) if modules else {}, name)

    whole, first = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
    tokenizer = files.read_json(locate(files.TOKENIZER_CONFIG))
    settings = {
        "max_seq_length": first.raw("max_seq_length") or _length(tokenizer),
        "do_lower_case": first.flag("do_lower_case", False),
        "use_chat_template": "message" in first.section("modality_config"),
        "prompts": whole.raw("prompts"),
        "default_prompt_name": whole.raw("default_prompt_name"),
        "dimensions": whole.raw("truncate_dim"),
    }
    more: dict[str, object] = {}
    if "Pooling" in modules:
        pooling = read(modules["Pooling"])
        settings["pooling_type"] = _mode(pooling)
        settings["include_prompt"] = pooling.flag("include_prompt", True)
        settings["normalize"] = "Normalize" in modules
    else:
        settings["use_activation"] = _has_sigmoid(config, whole)
    if "LogitScore" in modules:
        answers = read(modules["LogitScore"])
        no = [answers["false_token_id"]] if answers.has("false_token_id") else []
        more["classifier_from_token"] = [*no, answers.count("true_token_id", low=0)]
    more[POOLER_CONFIG] = {**settings, **config.section(POOLER_CONFIG)}
    return Fields({**config, **more}, config.source)


def _modules(path: Path) -> dict[str, str]:
    """The settings file of each, by its class."""
    if not (path.exists() or path.is_symlink()):
        return {}
    try:
        listed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HexinferError(f"Cannot read {path}: {error}. Mend it or fetch it again.") from None
    if not isinstance(listed, list):
        raise HexinferError(f"{path} must list modules, not {brief(listed)}.")
    entries = [Fields(entry, path.name) for entry in listed]
    kinds = [_class_name(entry.text("type")) for entry in entries]
    if kinds not in _CHAINS or entries[0].text("path", "") not in ("", "."):
        raise HexinferError(
            f"{path.name} has the modules {', '.join(kinds)}. Only a Transformer in the model's "
            "own folder is supported, with Pooling and Normalize, or LogitScore. Use another model."
        )
    folders = (inside(entry.text("path", ""), path.name) for entry in entries)
    return {kind: f"{folder}/{files.CONFIG}" for kind, folder in zip(kinds, folders, strict=True)}


def _class_name(path: str) -> str:
    """A checkpoint's own code keeps its whole name, so that it is never taken for the library's."""
    return (
        path.rpartition(".")[2] if path.startswith(("sentence_transformers.", "torch.")) else path
    )


def _length(tokenizer: Fields) -> int | None:
    """A tokenizer with no limit states a huge one."""
    length = tokenizer.raw("model_max_length")
    return length if isinstance(length, int) and length < 1 << 31 else None


def _mode(pooling: Fields) -> str:
    if not pooling:
        raise HexinferError(f"modules.json names {pooling.source}, which is missing. Fetch it.")
    flagged = [
        key.removeprefix("pooling_mode_")
        for key in pooling
        if key.startswith("pooling_mode_") and pooling.flag(key, False)
    ]
    named = pooling.raw("pooling_mode") or [_MODE_FLAGS.get(each, each) for each in flagged]
    modes = [str(each) for each in (named if isinstance(named, list) else [named])] or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES:
        raise HexinferError(
            f"{pooling.source}: the pooling mode {' with '.join(modes)} is not supported. "
            f"These are: {', '.join(_MODES)}."
        )
    return _MODES[modes[0]]


def _has_sigmoid(config: Fields, whole: Fields) -> bool | None:
    """Three generations of the library keep a cross-encoder's activation in three places."""
    for source, key in (
        (whole, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if source.has(key):
            if (name := _class_name(source.text(key))) not in _SIGMOIDS:
                raise source.refusal(key, "must be torch's Sigmoid or Identity")
            return _SIGMOIDS[name]
    return None
