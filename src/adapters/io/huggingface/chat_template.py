"""Chat templates, rendered in jinja2's sandbox as transformers renders them."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ....domain.chat.images import IMAGE_MARK, as_parts
from ....domain.chat.messages import Turn, read_messages
from ....domain.checks import brief
from ....domain.errors import HexinferError, RequestError
from ....domain.json_fields import Fields
from ....ports import Message
from . import folder as files

# Marks where the last message ends, wherever the template puts it. The space shows up trimming.
_END_MARK = "HEXINFER_END_OF_MESSAGE "
_TRIAL = "hexinfer_trial"


class ChatTemplates:
    """A model's templates by name: `default`, and sometimes `tool_use`."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources, self._special_tokens = sources, special_tokens

    def render(
        self, messages: Sequence[Message], template: str | None, variables: Mapping[str, object]
    ) -> str:
        conversation = read_messages(messages)
        values = {**self._special_tokens, "tools": None, "documents": None, **variables}
        continuing = values.pop("continue_final_message", False)
        if continuing:
            conversation[-1]["content"] = f"{conversation[-1].get('content') or ''}{_END_MARK}"
        source = self.source(template, has_tools=values["tools"] is not None)
        conversation = [_with_parts(turn, source) for turn in conversation]
        try:
            text = _compiled(source).render({**values, "messages": conversation})
        except Exception as error:  # a template can raise whatever Python's operators do
            raise RequestError(f"The chat template refused this conversation: {error}") from None
        return _cut_at_mark(text) if continuing else text

    def source(self, template: str | None, *, has_tools: bool) -> str:
        if template is not None:
            if template in self._sources:
                return self._sources[template]
            check_chat_template(template)
            return template
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                "The model has no chat template. Use its instruct version, give a plain prompt, "
                "or pass chat_template."
            )
        return self._sources[name]


def check_chat_template(text: object) -> None:
    if not isinstance(text, str) or not ("{{" in text or "{%" in text):
        raise RequestError(f"A chat template must be the Jinja text itself, not {brief(text)}.")
    try:
        _compiled(text)
    except (jinja2.TemplateError, RecursionError) as error:
        raise RequestError(f"The chat template does not compile: {error}") from None


def read_templates(folder: Path, config: Fields) -> dict[str, str]:
    return _from_files(folder) or _from_config(config)


def _from_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in (folder / files.MORE_CHAT_TEMPLATES).glob("*.jinja")}
    if (folder / files.CHAT_TEMPLATE).exists():
        paths["default"] = folder / files.CHAT_TEMPLATE
    try:
        return {name: path.read_text("utf-8-sig") for name, path in paths.items()}
    except (OSError, UnicodeDecodeError) as error:
        raise HexinferError(f"Cannot read a chat template in {folder} as UTF-8: {error}.") from None


def _from_config(config: Fields) -> dict[str, str]:
    stored = config.raw("chat_template")
    if isinstance(stored, list):
        entries = [Fields(entry, f"{config.source}: chat_template") for entry in stored]
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {} if stored is None else {"default": config.text("chat_template")}


def _with_parts(turn: Turn, source: str) -> Turn:
    """A template writes a user's images itself if it can. Any other keeps its mark."""
    content = turn.get("content")
    if not isinstance(content, str):
        return turn
    has_images = turn["role"] == "user" and IMAGE_MARK in content
    if has_images and _writes_images(source):
        return turn | {"content": as_parts(content)}
    if _needs_parts(source):
        return turn | {"content": [{"type": "text", "text": content}]}
    return turn


@functools.lru_cache(maxsize=16)
def _needs_parts(source: str) -> bool:
    """Some multimodal models' templates pass over content that is a string."""
    return _TRIAL not in _trial(source, _TRIAL) and _TRIAL in _trial(source, as_parts(_TRIAL))


@functools.lru_cache(maxsize=16)
def _writes_images(source: str) -> bool:
    without, shown = (_trial(source, as_parts(IMAGE_MARK * count + _TRIAL)) for count in (0, 1))
    # A template that expects text prints a list in Python's notation.
    return _TRIAL in shown and shown != without and repr(_TRIAL) not in shown


def _trial(source: str, content: object) -> str:
    tokens = {"bos_token": "", "eos_token": ""}
    try:
        return _compiled(source).render(messages=[{"role": "user", "content": content}], **tokens)
    except Exception:  # a template can raise whatever Python's operators do
        return ""


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise RequestError("The chat template leaves out the last message, so it cannot continue.")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks spans for training. Here its body just renders."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """jinja2's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment.from_string(source, globals=helpers)
