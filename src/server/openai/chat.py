"""`/v1/chat/completions`."""

import functools

import attrs

from ...domain import OutputDelta
from ...domain.chat.conversation import Conversation, ToolChoice
from ...domain.chat.messages import read_messages
from ...domain.chat.parser import ReplyParser
from ...domain.checks import brief
from ...ports import Message
from ..http.errors import ApiError
from ..job import Job
from ..prompts import PromptReader, effort_variables
from ..schema import JsonObject
from .choices import ChoicesWriter, envelope
from .logprobs import LogprobWriter, prompt_logprobs
from .requests import fitted_request, requested_structure
from .schema import AllowedTools, ChatBody, ChatMessage, ChatTool, ConversationBody


def chat_job(body: ChatBody, reader: PromptReader) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    prompt, reply = reader.chat_prompt(_with_choice(body))
    params = reader.params(
        body,
        max_tokens=body.length_limit,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=requested_structure(body),
    )
    request = fitted_request(prompt, params, body, reader, reply)
    reader.check_scores(params, copies=1)
    scores = LogprobWriter(reader.tokenizer, as_ids=body.return_tokens_as_token_ids)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    writer = ChoicesWriter(
        body,
        [request],
        [_Writer(index, body, scores, request.parser()) for index in range(body.n)],
        envelope("chatcmpl", kind, reader.model_name(body)),
        functools.partial(_describe_prompt, body, request.token_ids),
    )
    return Job(body=body, requests=[request], writer=writer, shows_prompt=body.shows_prompt)


def read_conversation(body: ConversationBody, tools: list[ChatTool]) -> Conversation:
    variables = effort_variables(body.reasoning_effort) | body.chat_template_kwargs
    variables |= {
        "tools": _dumped(tools) or variables.get("tools"),
        "documents": body.documents or variables.get("documents"),
        "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
    }
    return Conversation(messages=list(map(_message, body.messages)), variables=variables)


def _with_choice(body: ChatBody) -> Conversation:
    asked, tools = body.tool_choice, body.tools
    given = asked if isinstance(asked, str) else asked.model_dump()
    choice = ToolChoice.read(_dumped(tools), given, parallel=body.parallel_tool_calls)
    if isinstance(asked, AllowedTools):
        names = {tool.name for tool in choice.tools}
        tools = [tool for tool in tools if tool.function.name in names]
    return attrs.evolve(read_conversation(body, tools), choice=choice)


def _dumped(tools: list[ChatTool]) -> list[JsonObject]:
    return [tool.model_dump(exclude_none=True) for tool in tools]


def _message(message: ChatMessage) -> Message:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise ApiError(400, f"A {brief(message.role)} message needs its content.", "messages")
    values = message.model_dump(exclude=None if message.tool_calls else {"tool_calls"})
    if message.role == "developer":
        values["role"] = "system"
    return values


def _describe_prompt(body: ChatBody, tokens: tuple[int, ...], first: OutputDelta) -> JsonObject:
    fields: JsonObject = {"prompt_token_ids": tokens} if body.return_token_ids else {}
    if first.prompt_logprobs:
        fields["prompt_logprobs"] = prompt_logprobs(first.prompt_logprobs)
    return fields


@attrs.define
class _Writer:
    index: int
    body: ChatBody
    scores: LogprobWriter
    parser: ReplyParser
    started: bool = False
    calls: int = 0

    def write(self, delta: OutputDelta) -> JsonObject | None:
        body = self.body
        finish: str | None = delta.finish_reason
        message = self._message(delta)
        if finish == "stop" and self.parser.made_calls:
            finish = "stop" if isinstance(body.tool_choice, ChatTool) else "tool_calls"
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

    def _message(self, delta: OutputDelta) -> JsonObject:
        texts, calls = {"reasoning": "", "content": ""}, list[JsonObject]()
        for step, part, text in self.parser.read(delta):
            if part.kind != "call":
                texts[part.kind] += text
            elif step == "start":
                self.calls += 1
                function = {"name": part.name, "arguments": ""}
                calls.append(self._call(id=part.id, type="function", function=function))
            elif step == "delta":
                calls = calls or [self._call(function={"arguments": ""})]
                calls[-1]["function"]["arguments"] += text
        message: JsonObject = {"tool_calls": calls} if calls else {}
        if texts["reasoning"] and self.body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = texts["reasoning"]
        if not self.started:
            self.started, empty = True, None if message and not self.body.stream else ""
            return {
                "role": "assistant",
                "content": self._echo() + texts["content"] or empty,
            } | message
        return message | ({"content": texts["content"]} if texts["content"] else {})

    def _call(self, **fields: object) -> JsonObject:
        return {"index": self.calls - 1, **fields} if self.body.stream else fields

    def _echo(self) -> str:
        last = self.body.messages[-1]
        if not self.body.echo or last.role != "assistant":
            return ""
        return str(read_messages([last.model_dump()])[0]["content"])
