"""`/v1/chat/completions`."""

import functools
import secrets
import string

import attrs

from ...domain import OutputDelta, StructuredOutputsParams
from ...domain.checks import brief
from ..formats.reasoning import REASONING_PARSERS, ReasoningSplitter
from ..formats.tool_calls import JSON_LIST, TOOL_CALL_PARSERS, CallFormat, CallParser, CallPiece
from ..formats.tool_schema import calls_schema
from ..http.errors import ApiError
from ..job import Job, envelope
from ..settings import ServerSettings
from .logprobs import LogprobWriter, prompt_logprobs
from .prompts import PromptReader, requested_structure
from .schema import ChatBody, JsonObject, Tool


def chat_job(body: ChatBody, reader: PromptReader) -> Job:
    settings = reader.settings
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    form, forced = _tool_use(body, settings)
    text = reader.render(body)
    markers = _reasoning_markers(text, settings)
    structure = forced or requested_structure(body)
    if structure and markers:
        structure = attrs.evolve(structure, reasoning_markers=markers)
    params = reader.params(
        body,
        max_tokens=body.length_limit,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=structure,
        # Some tokenizers count a call's tags as special.
        skip_special_tokens=False if form else body.skip_special_tokens,
    )
    request = reader.prepare(text, params, body, add_special_tokens=body.add_special_tokens)
    tools = {tool.function.name for tool in body.tools}
    writers = [
        _Writer(
            index,
            body,
            LogprobWriter(reader.tokenizer, as_ids=body.return_tokens_as_token_ids),
            ReasoningSplitter(*markers) if markers else None,
            CallParser(form, tools) if form else None,
        )
        for index in range(body.n)
    ]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Job(
        body=body,
        requests=[request],
        writers=writers,
        envelope=envelope("chatcmpl", kind, settings.names[0]),
        describe_prompt=functools.partial(_describe_prompt, body, request.token_ids),
    )


def _describe_prompt(body: ChatBody, tokens: tuple[int, ...], first: OutputDelta) -> JsonObject:
    fields: JsonObject = {"prompt_token_ids": tokens} if body.return_token_ids else {}
    if first.prompt_logprobs:
        fields["prompt_logprobs"] = prompt_logprobs(first.prompt_logprobs)
    return fields


def _tool_use(
    body: ChatBody, settings: ServerSettings
) -> tuple[CallFormat | None, StructuredOutputsParams | None]:
    """The format in which to look for calls, and the grammar that forces one."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None, None
    if choice == "auto":
        if not (settings.auto_tool_choice and settings.tool_call_parser):
            raise ApiError(
                400,
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                '--tool-call-parser. Or send "required", "none" or a named tool.',
                "tool_choice",
            )
        return TOOL_CALL_PARSERS[settings.tool_call_parser], None
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        wanted = brief(choice.function.name) if isinstance(choice, Tool) else "a tool"
        raise ApiError(400, f"tool_choice asks for {wanted}. Add it to tools.", "tool_choice")
    schema = calls_schema(functions, several=choice == "required" and body.parallel_tool_calls)
    return JSON_LIST, StructuredOutputsParams(json=schema)


def _reasoning_markers(prompt: str, settings: ServerSettings) -> tuple[str, str] | None:
    if settings.reasoning_parser is None:
        return None
    opening, closing = REASONING_PARSERS[settings.reasoning_parser]
    # A template may begin the reasoning itself, or switch it off by writing an empty one.
    if prompt.rstrip().endswith(closing):
        return None
    return "" if prompt.rstrip().endswith(opening) else opening, closing


def _call_id() -> str:
    """Mistral's template takes back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@attrs.define
class _Writer:
    index: int
    body: ChatBody
    scores: LogprobWriter
    splitter: ReasoningSplitter | None
    parser: CallParser | None
    started: bool = False

    def write(self, delta: OutputDelta) -> JsonObject | None:
        body, finish = self.body, delta.finish_reason
        message = self._message(delta.text, last=finish is not None)
        if finish == "stop" and self.parser and self.parser.calls:
            finish = "stop" if isinstance(body.tool_choice, Tool) else "tool_calls"
        choice: JsonObject = {
            "index": self.index,
            "delta" if body.stream else "message": message,
            "logprobs": None,
            "finish_reason": finish,
            "stop_reason": delta.stop_reason,
        }
        if body.logprobs:
            choice["logprobs"] = self.scores.for_chat(delta.logprobs or (), body.top_logprobs)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice if message or finish or body.logprobs or body.return_token_ids else None

    def _message(self, content: str, *, last: bool) -> JsonObject:
        message: JsonObject = {}
        if self.splitter:
            reasoning, content = self.splitter.feed(content, last=last)
            if reasoning and self.body.include_reasoning:
                message["reasoning"] = message["reasoning_content"] = reasoning
        if self.parser:
            content, pieces = self.parser.feed(content, last=last)
            if not self.body.parallel_tool_calls:
                pieces = [piece for piece in pieces if piece.index == 0]
            if pieces:
                message["tool_calls"] = [self._call(piece) for piece in pieces]
        if not self.started:
            self.started, content = True, self._echo() + content
            empty = None if message and not self.body.stream else ""
            return {"role": "assistant", "content": content or empty} | message
        if content:
            message["content"] = content
        return message

    def _echo(self) -> str:
        last = self.body.messages[-1]
        if not self.body.echo or last.role != "assistant":
            return ""
        parts = last.content
        return parts if isinstance(parts, str) else "\n".join(part["text"] for part in parts)

    def _call(self, piece: CallPiece) -> JsonObject:
        call: JsonObject = {"index": piece.index} if self.body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        return call | {
            "id": _call_id(),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }
