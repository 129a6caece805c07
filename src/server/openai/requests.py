"""What chat and completions read alike: the structure, and how a prompt fits the context."""

from collections.abc import Mapping

from ...domain import RequestError, SamplingParams, StructuredOutputsParams
from ...domain.chat.reply import Reply
from ...domain.checks import brief
from ...domain.requests.context import ContextLengthError
from ...engine import Request
from ..http.errors import ApiError
from ..prompts import PromptReader
from ..schema import JsonObject
from .schema import ChatBody, CompletionBody, SamplingBody

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def fitted_request(
    prompt: str | list[int] | Mapping[str, object],
    params: SamplingParams,
    body: ChatBody | CompletionBody,
    reader: PromptReader,
    reply: Reply | None = None,
) -> Request:
    context, wanted = reader.engine.plan.max_model_len, body.length_limit or 0
    special = body.add_special_tokens
    if (keep := body.truncate_prompt_tokens) is not None:
        if isinstance(prompt, Mapping):
            raise ApiError(
                400,
                "truncate_prompt_tokens cannot cut images, embeddings or ranges. Leave it out.",
                "truncate_prompt_tokens",
            )
        if isinstance(prompt, str):
            prompt = reader.encode(prompt, add_special_tokens=special)
        keep = max(1, context - (wanted or 1)) if keep == -1 else keep
        prompt = prompt[max(0, len(prompt) - keep) :]
    request = reader.prepare(prompt, params, body, add_special_tokens=special, reply=reply)
    if wanted > (room := context - (length := len(request.token_ids))):
        detail = (
            f"The prompt has {length}, so max_tokens can be at most {room}, not {brief(wanted)}."
        )
        raise ContextLengthError(context, length, detail)
    return request


def requested_structure(body: SamplingBody) -> StructuredOutputsParams | None:
    """From `structured_outputs`, its older `guided_` spelling, or `response_format`."""
    guided = {name: getattr(body, f"guided_{name}") for name in _GUIDED}
    sources: list[JsonObject] = [guided, body.structured_outputs or {}]
    if (form := body.response_format) and form.type != "text":
        if form.type == "json_schema" and form.json_schema is None:
            raise ApiError(400, "response_format needs its json_schema.", "response_format")
        schemas = [form.json_schema.content] if form.json_schema else []
        schemas += [form.content] if form.content else []
        sources += [{"json": schema} for schema in schemas] or [{"json_object": True}]
    merged: JsonObject = {}
    for name, value in (item for source in sources for item in source.items()):
        if value is not None and value is not False and merged.setdefault(name, value) != value:
            raise RequestError(f"The structured output's {name} is given twice. Keep one.")
    return StructuredOutputsParams.from_keywords(merged) if merged else None
