"""From the bytes of a request to a checked body."""

import json
from typing import NoReturn, TypeVar

import pydantic
from fastapi import Request
from starlette.requests import ClientDisconnect

from ...domain.checks import brief
from ..openai.schema import Body, JsonObject
from ..settings import MAX_JSON_DEPTH, ServerSettings
from .errors import ApiError

B = TypeVar("B", bound=Body)

# Fields of OpenAI, vLLM and llama.cpp that would change the answer, with the values that do not.
# A route whose body declares one supports it.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "bidirectional_ranges": ([],),
    "cache_salt": (),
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
    "thinking_token_budget": (),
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


def parse_json(text: str | bytes, name: str = "The body") -> JsonObject:
    too_deep = ApiError(400, f"{name} nests over {MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        values = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"{name} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, f"{name} must be a JSON object, not {brief(values)}.")
    level: list[JsonObject | list[object]] = [values]
    for _ in range(MAX_JSON_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, (dict, list))]
        if not level:
            return values
    raise too_deep


def checked_body(kind: type[B], values: JsonObject, settings: ServerSettings) -> B:
    try:
        body = kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise _invalid(error) from None
    if body.model and body.model not in settings.names:
        served = ", ".join(settings.names)
        raise ApiError(404, f"There is no model {brief(body.model)}. Use {served}.", "model")
    for name, harmless in (*_UNSUPPORTED.items(), ("best_of", (1, values.get("n")))):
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
