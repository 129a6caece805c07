"""From Anthropic's messages to a conversation."""

import re

from ...domain.chat.conversation import Conversation
from ...domain.chat.images import image_part
from ...domain.checks import brief
from ..http.errors import THREAD_NOT_FOUND, ApiError
from ..prompts import PromptReader
from ..transcript import Piece, Transcript, function, joined, left_out, unread
from .schema import (
    CountTokensBody,
    InputMessage,
    OtherBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolDefinition,
    ToolReference,
    ToolResultBlock,
    ToolUseBlock,
)

# Claude Code's changes with each request, and would leave nothing for the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Records of what only Anthropic's own servers do.
_PASSED_OVER = ("redacted_thinking", "_tool_use", "_tool_result")
_MODES = {"any": "required", "tool": "required"}


def read_conversation(body: CountTokensBody, prompts: PromptReader) -> Conversation:
    if body.thread and body.thread.type == "continue":
        # At this code Anthropic's clients send it all again, and the prefix cache has the rest.
        reason = "thread: this server keeps none. Send the whole conversation."
        raise ApiError(404, reason, "thread", THREAD_NOT_FOUND)
    reader, choice = _Reader(body.tools, prompts.takes_images), body.tool_choice
    transcript = reader.transcript
    texts = [body.system] if isinstance(body.system, str) else [each.text for each in body.system]
    if system := joined(*(_BILLING_LINE.sub("", text) for text in texts)):
        transcript.source = "system"
        transcript.say("system", system)
    for place, message in enumerate(body.messages):
        transcript.source = f"messages[{place}]"
        reader.read(message)
    if choice.type == "tool" and choice.name is None:
        raise ApiError(400, "tool_choice.name: Field required.", "tool_choice")
    only = [str(choice.name)] if choice.type == "tool" else None
    if any(tool.type != "custom" and [tool.name] == only for tool in body.tools):
        reason = f"tool_choice forces {brief(choice.name)}, which only Anthropic's servers have."
        raise ApiError(400, f"{reason} Describe it with an input_schema.", "tool_choice")
    defaults = prompts.settings.chat_template_kwargs
    variables = {"enable_thinking": defaults.get("enable_thinking", False)}
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    if body.output_config.effort:
        variables["reasoning_effort"] = body.output_config.effort
    if body.messages[-1].role == "assistant" and not transcript.turns[-1].get("tool_calls"):
        variables |= {"continue_final_message": True, "add_generation_prompt": False}
    return transcript.conversation(
        variables | body.chat_template_kwargs,
        _MODES.get(choice.type, choice.type),
        only,
        parallel=not (choice.disable_parallel_tool_use or only),
    )


class _Reader:
    def __init__(self, tools: list[ToolDefinition], takes_images: bool) -> None:
        self._takes_images = takes_images
        self.transcript = Transcript()
        self._tools = {tool.name: tool for tool in tools}
        # With no search here to find them, deferred tools would never be seen.
        hosted_search = any(tool.type.startswith("tool_search") for tool in tools)
        for place, tool in enumerate(tools):
            if tool.type == "custom" and tool.input_schema is None:
                raise ApiError(400, f"tools.{place}.input_schema: Field required.", "tools")
            if hosted_search or not tool.defer_loading:
                self._offer(tool, listed=True)

    def read(self, message: InputMessage) -> None:
        transcript, texts = self.transcript, list[Piece]()
        content = message.content
        blocks = [TextBlock(type="text", text=content)] if isinstance(content, str) else content
        for place, block in enumerate(blocks):
            if isinstance(block, ThinkingBlock | ToolUseBlock) and message.role != "assistant":
                raise self._refusal(place, f"only an assistant's message may have {block.type}")
            match block:
                case TextBlock():
                    texts.append(block.text)
                case ThinkingBlock():
                    transcript.think(block.thinking)
                case ToolUseBlock():
                    transcript.call(block.id, block.name, block.input)
                case ToolResultBlock():
                    transcript.result(block.tool_use_id, *self._result(block))
                case ToolChangeBlock():
                    texts.append(self._change(block))
                case OtherBlock() if (text := _document(block)) is not None:
                    texts.append(text)
                case OtherBlock(type="image") if self._takes_images and message.role != "assistant":
                    if (image := _image(block)) is None:
                        raise self._refusal(place, "an image's source must be base64 or a url")
                    texts.append(image)
                case OtherBlock() if not block.type.endswith(_PASSED_OVER):
                    raise self._refusal(place, unread(block.type, self._takes_images))
        if texts or not any(isinstance(block, ToolResultBlock) for block in blocks):
            transcript.say(message.role, *texts)

    def _result(self, block: ToolResultBlock) -> list[Piece]:
        def piece(part: TextBlock | ToolReference | OtherBlock) -> Piece:
            if isinstance(part, ToolReference):
                return self._offer(self._tools.get(part.tool_name))
            if isinstance(part, TextBlock):
                return part.text
            image = _image(part) if self._takes_images else None
            return image or _document(part) or left_out(part.type, self._takes_images)

        content = block.content
        pieces: list[Piece] = (
            [content] if isinstance(content, str) else [*filter(None, map(piece, content))]
        )
        if block.is_error:
            first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {first}")
        return pieces

    def _change(self, block: ToolChangeBlock) -> str:
        if block.type == "tool_removal":
            self.transcript.withdraw(block.tool.name)
            return f"The tool {block.tool.name} is no longer available."
        described = self._offer(block.tool.definition or self._tools.get(block.tool.name))
        return described and f"This tool is now available: {described}"

    def _offer(self, tool: ToolDefinition | None, *, listed: bool = False) -> str:
        if tool is None or tool.type != "custom":
            return ""
        described = function(tool.name, tool.description, tool.input_schema)
        return self.transcript.offer(described, listed=listed, strict=tool.strict)

    def _refusal(self, place: int, reason: str) -> ApiError:
        return ApiError(400, f"{self.transcript.source}.content[{place}]: {reason}.", "messages")


def _image(block: OtherBlock) -> Piece | None:
    match (block.model_extra or {}).get("source") if block.type == "image" else None:
        case {"type": "base64", "data": str(data)}:
            return image_part(f"data:;base64,{data}")
        case {"type": "url", "url": str(url)}:
            return image_part(url)
    return None


def _document(block: OtherBlock) -> str | None:
    """The text of a plain-text document or a search result."""
    fields = block.model_extra or {}
    title, source = fields.get("title"), fields.get("source")
    if block.type == "document" and isinstance(source, dict):
        body = source.get("data") if source.get("type") == "text" else source.get("content")
    else:
        body = fields.get("content") if block.type == "search_result" else None
    texts = (
        [p.get("text") for p in body if isinstance(p, dict)] if isinstance(body, list) else [body]
    )
    if not all(isinstance(text, str) for text in texts):
        return None
    return joined(title if isinstance(title, str) else "", *map(str, texts))
