"""`/v1/chat/completions`."""

import functools
import secrets
import string

import attrs

from ...domain import OutputDelta
from ...domain.chat.messages import read_messages
from ...domain.chat.reasoning import REASONING_PARSERS, THINK_TAGS, Phase, ReasoningSplitter
from ...domain.chat.tool_calls import CallParser, CallPiece
from ..http.errors import ApiError
from ..job import Job, envelope
from .logprobs import LogprobWriter, prompt_logprobs
from .prompts import PromptReader
from .schema import ChatBody, JsonObject, Tool
from .tool_choice import tool_use


def chat_job(body: ChatBody, reader: PromptReader) -> Job:
    settings = reader.settings
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    use = tool_use(body, settings)
    prompt, structure = reader.render(body, use.tools), use.structure
    markers, may_omit_opening = None, False
    if settings.reasoning_parser and prompt.phase is not Phase.ANSWER:
        markers = THINK_TAGS if prompt.phase is Phase.START else ("", THINK_TAGS[1])
        # Under a grammar, reasoning always has its opening tag.
        may_omit_opening = REASONING_PARSERS[settings.reasoning_parser] and not structure
    if structure and markers:
        structure = attrs.evolve(structure, reasoning_markers=markers)
    params = reader.params(
        body,
        max_tokens=body.length_limit,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=structure,
    )
    request = reader.prepare(
        prompt.text, params, body, add_special_tokens=body.add_special_tokens, keep_tags=prompt.tags
    )
    reader.check_scores(params, copies=1)
    writers = [
        _Writer(
            index,
            body,
            LogprobWriter(reader.tokenizer, as_ids=body.return_tokens_as_token_ids),
            ReasoningSplitter(*markers, may_omit_opening=may_omit_opening) if markers else None,
            use.parser(),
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
        message = self._message(delta)
        if finish == "stop" and self._made_calls():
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

    def _made_calls(self) -> bool:
        """A call whose arguments are broken was not made."""
        whole = self.parser.whole_calls() if self.parser else []
        return bool(whole) and all(whole if self.body.parallel_tool_calls else whole[:1])

    def _message(self, delta: OutputDelta) -> JsonObject:
        message: JsonObject = {}
        content, last = delta.text, delta.finish_reason is not None
        if self.splitter:
            cut_short = delta.finish_reason == "length" or isinstance(delta.stop_reason, str)
            reasoning, content = self.splitter.feed(content, last=last, cut_short=cut_short)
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
        return str(read_messages([last.model_dump()])[0]["content"])

    def _call(self, piece: CallPiece) -> JsonObject:
        call: JsonObject = {"index": piece.index} if self.body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        return call | {
            "id": _call_id(),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }
