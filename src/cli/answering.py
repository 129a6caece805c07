"""The flags that `serve` and `run-batch` share: how a request is read and answered."""

from pathlib import Path
from typing import Annotated, Any

from ..domain import HexinferError, SamplingParams
from ..domain.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from ..domain.checks import brief, json_mapping, known_names
from ..domain.requests.lora import LoRARequest
from .flag import choice, flag, json_flag


def _variables(name: str, text: str) -> dict[str, object]:
    return json_mapping(name, text or {})


def _sampling(name: str, text: str) -> dict[str, object]:
    overrides = _variables(name, text)
    if "max_new_tokens" in overrides:
        overrides["max_tokens"] = overrides.pop("max_new_tokens")
    try:
        SamplingParams.from_keywords(overrides)
    except HexinferError as error:
        raise HexinferError(f"{name}: {error}") from None
    return overrides


def _template(name: str, given: str) -> str:
    from ..adapters.io.huggingface.chat_template import check_chat_template

    try:
        inline = "{{" in given or "{%" in given
        text = given if inline else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise HexinferError(f"{name} is neither Jinja nor a file: {error}.") from None
    check_chat_template(text)
    return text


def _lora_module(name: str, text: str) -> LoRARequest:
    if text.lstrip().startswith("{"):
        fields = json_mapping(name, text)
        known_names(f"key of {name}", fields, ("name", "path", "base_model_name"))
    else:
        fields = dict(zip(("name", "path"), map(str.strip, text.split("=", 1)), strict=False))
    match fields:
        case {"name": str(called), "path": str(path)} if called.strip() and path.strip():
            return LoRARequest(called, 1, path, str(fields.get("base_model_name") or "") or None)
    raise HexinferError(
        f"{name} takes NAME=PATH, or JSON with a name and a path, not {brief(text)}."
    )


def lora_modules(given: list[str] | None) -> list[LoRARequest]:
    return [_lora_module("--lora-modules", text) for text in given or ()]


LoraModules = Annotated[
    list[str] | None,
    flag(
        "LoRA adapters to serve as models, each as NAME=PATH. It implies --enable-lora.",
        read=lambda name, given: lora_modules(given) and given,
    ),
]
ModelNames = Annotated[list[str] | None, flag("Names for the model.")]
ChatTemplate = Annotated[str | None, flag("A Jinja template, or its file.", read=_template)]
TemplateVariables = Annotated[Any, json_flag("The template's variables, as JSON.", _variables)]
ToolCallParser = Annotated[
    str | None,
    flag("The format of calls, in place of the template's.", read=choice(*TOOL_CALL_PARSERS)),
]
ReasoningParser = Annotated[
    str | None, flag("The same for reasoning, or none.", read=choice(*REASONING_PARSERS))
]
GenerationConfig = Annotated[
    str,
    flag(
        "auto samples as the model suggests; vllm uses neutral defaults.",
        read=choice("auto", "vllm"),
    ),
]
SamplingOverrides = Annotated[Any, json_flag("Sampling defaults, as JSON.", _sampling)]
