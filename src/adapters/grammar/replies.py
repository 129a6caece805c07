"""The grammar of a reply: reasoning, then text, then calls, each as the model's format has it.

Wherever the reply's parser finds a call, this grammar has held it to a tool and its schema.
"""

from ...domain.chat.formats import JSON, Literal, Tags
from ...domain.chat.markers import NAME
from ...domain.chat.reply import Phase, Reply
from ...domain.chat.tools import INPUT, Schema, Tool, types
from .lark import ANSWER, ANY_TEXT, Rules, literal
from .markup import Markup
from .values import Members, ValueRules

_PROSE = "/(?s:.+)/?"
_TAG_START = "<"


def input_closing(reply: Reply) -> str:
    """What ends a custom tool's input."""
    notation = reply.format.calls.arguments
    if isinstance(notation, Tags):
        return notation.padding + notation.closing
    return notation.quote or '"'


def capture_name(place: int) -> str:
    """For a call of the custom tool at that place among the tools."""
    return f"tool_{place}"


class ReplyGrammar:
    def __init__(self, reply: Reply, input_token: int) -> None:
        self._reply, self._form, self._rules = reply, reply.format.calls, Rules()
        self._markup = Markup(self._rules, self._form.rigid)
        self._input = f"<[{input_token}]>"

    def text(self) -> str:
        """The structure, if there is one, stands in the place of both text and calls."""
        reply, rules = self._reply, self._rules
        form, channel, asides = reply.reasoning, "", ""
        if form and form.channels:
            channel = self._markup.one_of(form.channels)
            asides = f"({channel} {rules.lazy(f'{ANY_TEXT} {literal(form.closing)}')})*"
        if reply.structure:
            body = f"{channel} {ANSWER}"
        elif not reply.choice.tools:
            body = f"{asides} {channel} {_PROSE}"
        elif reply.choice.required:
            body = self._calls(after_text=False)
        else:
            body = f"{asides} ({channel} {_PROSE} | {self._calls(after_text=True)})"
        return rules.grammars(f"{self._reasoning()} {body}", reply.structure)

    def _reasoning(self) -> str:
        if (form := self._reply.reasoning) is None:
            return ""
        thought = self._rules.lazy(f"{ANY_TEXT} {literal(form.closing)}")
        if not form.channels:
            free = not (self._reply.structure or self._reply.choice.required)
            thought += "" if free else r" /\n{1,2}/?"
        if self._reply.phase is Phase.REASONING:
            return thought
        opening = self._rules.lazy(rf"/\n{{0,4}}/ {literal(form.opening.strip())}")
        return f"({opening} {thought})?"

    def _calls(self, *, after_text: bool) -> str:
        form, rules, markup = self._form, self._rules, self._markup
        choice, opening = self._reply.choice, literal(form.opening)
        rests = [self._after_head(place, tool) for place, tool in enumerate(choice.tools)]

        def any_call(*, lazy: bool) -> str:
            heads = (markup.one_of(form.heads, literal(t.name), lazy=lazy) for t in choice.tools)
            return rules.rule(" | ".join(map(" ".join, zip(heads, rests, strict=True))))

        starts, more = [], ""
        if opening:
            first = rules.lazy(f"{ANY_TEXT} {opening}") if after_text else opening
            call, before = any_call(lazy=False), markup.text(form.before)
            starts.append(f"{first} {before} {call}")
            if choice.parallel and form.separator is not None:
                more = f"({markup.text(form.separator)} {call})*"
        if form.bare:
            starts.append(any_call(lazy=True))
        run = f"({' | '.join(starts)}) {more} {markup.text(form.closing)}"
        if opening and choice.parallel and form.separator is None:
            gap = markup.gap("\n")
            return f"{run} ({gap} {opening} {before} {call} {markup.text(form.closing)})* ({gap})?"
        return run

    def _after_head(self, place: int, tool: Tool) -> str:
        notation, tails = self._form.arguments, self._form.tails
        if tool.grammar:
            return self._rules.rule(f"{self._custom(place, notation)} {self._markup.one_of(tails)}")
        spelling = JSON if isinstance(notation, Tags) else notation
        values = ValueRules(self._markup, tool, spelling, python=notation != JSON)
        if isinstance(notation, Tags):
            body = values.arguments(self._tagged(notation, tool, values))
        else:
            body = values.arguments(values.members(notation, top=True))
            body += f" {self._markup.one_of(tails)}"
        values.finish()
        return self._rules.rule(body)

    def _tagged(self, tags: Tags, tool: Tool, values: ValueRules) -> Members:
        """A value ends only where a tag follows its closing, so it takes that tag's `<` too."""
        markup, start = self._markup, f"~{_TAG_START}"

        def member(key: str | None, schema: object, declared: list[str]) -> str:
            def opening(marker: str) -> str:
                return markup.text(marker[1:], values.key(key, declared))

            end, branches = markup.pattern(tags.closing + start), tool.branches(schema)
            strings = [each for each in branches if "string" in types(each)]
            options, others = [], [schema]
            if strings:
                values.expect_plain(schema, *strings)
                raw = (values.raw_string(each, "", end, tags.padding) for each in strings)
                options.append(f"{opening(tags.opening)} ({' | '.join(raw)})")
                others = [_no_string(each) for each in branches if types(each) - {"string"}]
            if others:
                value = f"{literal(tags.padding)} ({' | '.join(map(values.value, others))})"
                ending = f"{markup.text(f'~{tags.closing}')} {markup.text(start)}"
                options.append(f"{opening(tags.json_opening or tags.opening)} {value} {ending}")
            return " | ".join(options)

        return Members(markup.text(start), member, "", markup.text(self._form.tails[0][1:]))

    def _custom(self, place: int, notation: Literal | Tags) -> str:
        markup, closing = self._markup, literal(input_closing(self._reply))
        if isinstance(notation, Tags):
            opening = markup.text(f"~{notation.opening}", literal(INPUT))
            before, after = f"{opening} {literal(notation.padding)}", markup.gap()
        else:
            first, last = tuple(notation.brackets)
            key = markup.text(f"{first}~{NAME}{notation.assign}", literal(notation.key(INPUT)))
            before, after = f"{key} {closing}", markup.text(f"~{last}")
        called = self._rules.rule(before, f'capture="{capture_name(place)}"')
        return f"{called} {self._input} {closing} {after}"


def _no_string(schema: Schema) -> Schema:
    return schema | {"type": sorted(types(schema) - {"string"})}
