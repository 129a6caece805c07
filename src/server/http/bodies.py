"""From the bytes of a request to a checked body."""

import json
from collections.abc import Sequence
from typing import NoReturn, TypeVar

import pydantic
from fastapi import Request
from starlette.requests import ClientDisconnect

from ...domain.checks import brief
from ..schema import Body, JsonObject
from ..settings import MAX_JSON_DEPTH, MAX_JSON_ITEMS, ServerSettings
from .errors import ApiError

B = TypeVar("B", bound=Body)
SMALL_BODY = 1 << 15
"""Bytes that are read in no time."""
# Token ids lie no deeper than this: in a prompt, in a list of them, in the body.
_PROMPT_DEPTH = 3

# Fields of OpenAI, vLLM and llama.cpp that would change the answer, with the values that do not.
# A route whose body declares one supports it.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "bidirectional_ranges": ([],),
    "chat_template": (),
    "dry_multiplier": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_is_token_ids": (),
    "repeat_penalty": (1,),
    "repetition_detection": (),
    "structural_tag": (),
    "suffix": ("",),
    "top_a": (0,),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
    "xtc_probability": (0,),
}


async def read_bytes(request: Request, limit: int) -> bytes:
    body = bytearray()
    declared = request.headers.get("content-length", "")
    try:
        if not (declared.isdecimal() and int(declared) > limit):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    break
            else:
                return bytes(body)
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was complete.") from None
    raise ApiError(413, f"The body is over {limit} bytes. Send less, or raise --max-body-bytes.")


def parse_json(raw: bytes) -> JsonObject:
    too_deep = ApiError(400, f"The body nests over {MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
        check_items("The body", [text])
        values = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, f"The body must be a JSON object, not a {type(values).__name__}.")
    level: list[JsonObject | list[object]] = [values]
    nested = 0
    for depth in range(1, MAX_JSON_DEPTH + 1):
        # A chat template may indent each of these by its depth.
        nested += sum(map(len, level)) if depth > _PROMPT_DEPTH else 0
        if nested > MAX_JSON_ITEMS:
            raise _too_many("The body")
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, (dict, list))]
        if not level:
            return values
    raise too_deep


def check_items(name: str, texts: Sequence[str], marks: str = "[{:") -> None:
    """Before JSON is parsed, which holds the GIL and takes far more memory than its text."""

    def count(text: str) -> int:
        return sum(map(text.count, marks))

    def outside_strings(text: str) -> str:
        return "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])

    rough = sum(map(count, texts))
    if rough > MAX_JSON_ITEMS and sum(map(count, map(outside_strings, texts))) > MAX_JSON_ITEMS:
        raise _too_many(name)


def _too_many(name: str) -> ApiError:
    return ApiError(400, f"{name} has over {MAX_JSON_ITEMS} JSON items. Split the request up.")


def checked_body(kind: type[B], values: JsonObject, settings: ServerSettings) -> B:
    try:
        body = kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise _invalid(error) from None
    if body.model and body.model not in settings.served:
        served = ", ".join(settings.served)
        raise ApiError(404, f"There is no model {brief(body.model)}. Use {served}.", "model")
    unsupported = {**_UNSUPPORTED, **kind.unsupported, "best_of": (1, values.get("n"))}
    for name, harmless in unsupported.items():
        if values.get(name) not in (None, *harmless) and name not in kind.model_fields:
            reason = f"{name} is not supported, and ignoring it would change the answer."
            raise ApiError(400, f"{reason} Leave it out.", name)
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def _invalid(error: pydantic.ValidationError) -> ApiError:
    # A union fails once for each of its forms. The form that got furthest is the one meant.
    fault = max(
        error.errors(include_url=False),
        key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")),
    )
    # pydantic names a union's forms in the path too, such as `list[int]` or `Tool`.
    path = [str(step) for step in fault["loc"] if isinstance(step, int) or step.isidentifier()]
    place = ".".join(step for step in path if step != "str") or "The body"
    return ApiError(400, f"{place}: {fault['msg']}.", path[0] if path else None)
