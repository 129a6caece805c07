"""How each family of models writes reasoning and tool calls, in the notation of `markers`.

The parser, the grammar and the recognition of a chat template all follow from these descriptions.
"""

# ruff: noqa: RUF001 (DeepSeek's tags do have full-width bars)

import json
import re
from collections.abc import Iterable, Mapping

import attrs

from .markers import spelled

_KEY_WORD = r"""[^\x00-\x20"'(),:<=>\[\]{}\\]{1,64}"""
BARE_KEY = f"{_KEY_WORD}( {_KEY_WORD}){{0,7}}"


@attrs.frozen
class ReasoningFormat:
    opening: str
    closing: str
    channels: tuple[str, ...] = ()
    """If there are any, text too stands between one of these and `closing`."""
    may_omit_opening: bool = False


@attrs.frozen(kw_only=True)
class Literal:
    """Arguments as JSON, or as a notation that differs from it only in punctuation."""

    brackets: str = "{}"
    assign: str = ": "
    separator: str = ", "
    quote: str = ""
    """Stands around a string that has no escapes. With one, keys are bare at every depth."""

    def key(self, name: str) -> str:
        """An argument's, not a nested one."""
        bare = self != JSON and re.fullmatch(BARE_KEY, name)
        return name if bare else self.write(name)

    def write(self, value: object) -> str:
        if self.quote and isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if self.quote and isinstance(value, list):
            return f"[{self.separator.join(map(self.write, value))}]"
        if self.quote and isinstance(value, Mapping):
            return self.write_arguments(value)
        return json.dumps(value, ensure_ascii=False)

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        pairs = (self.key(key) + self.assign + self.write(v) for key, v in arguments.items())
        return self.brackets[0] + self.separator.join(pairs) + self.brackets[1]


@attrs.frozen
class Tags:
    """Each argument between tags: a string as it is, and any other value as JSON."""

    opening: str
    closing: str
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""
    json_opening: str = ""
    """For a value that is no string. Without it, the tool's schema has to tell."""

    def write_arguments(self, arguments: Mapping[str, object]) -> str:
        text = ""
        for key, value in arguments.items():
            opening = self.opening if isinstance(value, str) else self.json_opening or self.opening
            body = value if isinstance(value, str) else JSON.write(value)
            text += f"\n{spelled(opening, key)}{self.padding}{body}{self.padding}{self.closing}"
        return f"{text}\n"


JSON = Literal()
THINK = ReasoningFormat("<think>", "</think>")


@attrs.frozen(kw_only=True)
class CallFormat:
    """`opening before call (separator call)* closing`, where a call is `head arguments tail`.

    Of several heads or tails, the first is the usual one.
    """

    names: tuple[str, ...]
    """For `--tool-call-parser`, as in vLLM."""
    opening: str
    before: str = ""
    heads: tuple[str, ...]
    arguments: Literal | Tags = JSON
    tails: tuple[str, ...] = ("",)
    separator: str | None = None
    """With none, each call has an opening and a closing of its own."""
    closing: str = ""
    bare: bool = False
    """Whether a call that begins a message needs no opening."""
    rigid: bool = False
    """Whether whitespace is held to exactly what is written here."""
    reasoning: ReasoningFormat = THINK
    hint: str = ""
    """Gives away a template that lists tools, and leaves the writing of calls to its caller."""

    def write(self, calls: Iterable[tuple[str, Mapping[str, object]]]) -> str:
        opening = "" if self.bare else spelled(self.opening + self.before)
        closing = spelled(self.closing)
        between = f"{closing}\n{opening}" if self.separator is None else spelled(self.separator)
        written = (
            spelled(self.heads[0], name)
            + self.arguments.write_arguments(arguments)
            + spelled(self.tails[0])
            for name, arguments in calls
        )
        return opening + between.join(written) + closing


@attrs.frozen
class ChatFormat:
    calls: CallFormat
    reasoning: ReasoningFormat | None

    def __str__(self) -> str:
        calls = "general" if self.calls is GENERAL else self.calls.names[0]
        reasoning = self.reasoning.opening.strip() if self.reasoning else "none"
        return f"Tool calls: {calls}. Reasoning: {reasoning}."

    @property
    def spelling(self) -> str:
        """All its fixed text. A special token that occurs in it has to be read as text."""
        calls, reasoning = self.calls, self.reasoning or THINK
        texts = [calls.opening, *calls.heads, *calls.tails, calls.closing]
        texts += [reasoning.opening, reasoning.closing, *reasoning.channels]
        return "\0".join([*texts, *attrs.astuple(calls.arguments)])


_JSON_HEAD = '{~"name": "NAME", "arguments": '
_MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
_GEMMA_THOUGHT = ReasoningFormat("<|channel>thought\n", "<channel|>")
_ANALYSIS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    channels=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>WORD<|message|>",
        "<|channel|>commentary<|message|>",
    ),
)
_HERMES = CallFormat(
    names=("hermes",),
    opening="<tool_call>",
    before="\n",
    heads=(_JSON_HEAD,),
    tails=("~}",),
    closing="\n</tool_call>",
)
_DEEPSEEK = CallFormat(
    names=("deepseek_v31",),
    opening="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
    tails=("~<｜tool▁call▁end｜>",),
    separator="~",
    closing="~<｜tool▁calls▁end｜>",
)
_DSML = CallFormat(
    names=("deepseek_v32",),
    opening="<｜DSML｜function_calls>",
    before="\n",
    heads=('<｜DSML｜invoke name="NAME">',),
    arguments=Tags(
        '<｜DSML｜parameter name="NAME" string="true">',
        "</｜DSML｜parameter>",
        json_opening='<｜DSML｜parameter name="NAME" string="false">',
    ),
    tails=("</｜DSML｜invoke>",),
    separator="\n",
    closing="\n</｜DSML｜function_calls>",
)

GENERAL = attrs.evolve(_HERMES, rigid=True)
"""For a model with no format. Its calls read in the next prompt just as it wrote them."""

CALL_FORMATS: tuple[CallFormat, ...] = (
    _HERMES,
    CallFormat(
        names=("qwen3_xml", "qwen3_coder"),
        opening="<tool_call>",
        before="\n",
        heads=("<function=NAME>",),
        arguments=Tags("<parameter=NAME>", "</parameter>", padding="\n"),
        tails=("</function>",),
        closing="\n</tool_call>",
    ),
    CallFormat(
        names=("glm45", "glm47"),
        opening="<tool_call>",
        heads=("NAME",),
        arguments=Tags("<arg_key>NAME</arg_key>\n<arg_value>", "</arg_value>"),
        tails=("</tool_call>",),
    ),
    CallFormat(
        names=("mistral",),
        opening="[TOOL_CALLS]",
        heads=("NAME[ARGS]", "NAME[CALL_ID]WORD[ARGS]"),
        reasoning=_MISTRAL_THINK,
    ),
    CallFormat(
        names=("mistral",),
        opening="[TOOL_CALLS]",
        before="~[~",
        heads=(_JSON_HEAD,),
        tails=("~}", '~, "id": "WORD"~}'),
        separator="~, ",
        closing="~]",
        reasoning=_MISTRAL_THINK,
    ),
    attrs.evolve(
        _DEEPSEEK,
        names=("deepseek_v3",),
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
        tails=("\n```<｜tool▁call▁end｜>",),
        separator="\n",
    ),
    _DEEPSEEK,
    _DSML,
    attrs.evolve(
        _DSML,
        names=("deepseek_v4",),
        opening="<｜DSML｜tool_calls>",
        closing="\n</｜DSML｜tool_calls>",
    ),
    CallFormat(
        names=("minimax",),
        opening="<tool_calls>",
        before="\n",
        heads=(_JSON_HEAD,),
        tails=("~}",),
        separator="\n",
        closing="\n</tool_calls>",
    ),
    CallFormat(
        names=("minimax_m2",),
        opening="<minimax:tool_call>",
        before="\n",
        heads=('<invoke name="NAME">',),
        arguments=Tags('<parameter name="NAME">', "</parameter>"),
        tails=("</invoke>",),
        separator="\n",
        closing="\n</minimax:tool_call>",
    ),
    CallFormat(
        names=("gemma4",),
        opening="<|tool_call>",
        heads=("call:NAME",),
        arguments=Literal(assign=":", separator=",", quote='<|"|>'),
        closing="<tool_call|>",
        reasoning=_GEMMA_THOUGHT,
    ),
    CallFormat(
        names=("lfm2",),
        opening="<|tool_call_start|>",
        before="~[",
        heads=("NAME",),
        arguments=Literal(brackets="()", assign="="),
        separator=", ",
        closing="]<|tool_call_end|>",
        hint="List of tools: ",
    ),
    CallFormat(
        names=("granite",),
        opening="<|tool_call|>",
        before="~[~",
        heads=(_JSON_HEAD,),
        tails=("~}",),
        separator="~, ",
        closing="~]",
        hint="<|tool_call|>",
    ),
    CallFormat(
        names=("openai",),
        opening="",
        heads=tuple(
            f"{address}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for address in (f" to=functions.NAME{channel}", f"{channel} to=functions.NAME")
            for kind in (" json", " <|constrain|>json", "")
        ),
        bare=True,
        reasoning=_ANALYSIS,
    ),
    CallFormat(
        names=("llama3_json", "llama4_json"),
        opening="<|python_tag|>",
        heads=(
            '{~"name": "NAME", "parameters": ',
            _JSON_HEAD,
            '{~"type": "function", "name": "NAME", "parameters": ',
        ),
        tails=("~}",),
        separator="~; ",
        bare=True,
    ),
)
TOOL_CALL_PARSERS = tuple(dict.fromkeys(name for form in CALL_FORMATS for name in form.names))
REASONING_PARSERS: Mapping[str, ReasoningFormat | None] = {
    **dict.fromkeys(("qwen3", "deepseek_v3", "glm45", "minimax_m2"), THINK),
    "deepseek_r1": attrs.evolve(THINK, may_omit_opening=True),
    "mistral": _MISTRAL_THINK,
    "gemma4": _GEMMA_THOUGHT,
    "openai_gptoss": _ANALYSIS,
    "none": None,
}
