"""A tool's schema as Lark rules, in the notation of the model's calls.

llguidance's own compiler knows only JSON, and only properties in the schema's order, so a model
would lose an optional argument by writing a later one first. It gets the numbers, the JSON strings
and the rare keywords. What neither can enforce is let go, unless the tool is strict.
"""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from ...domain.chat.formats import BARE_KEY, JSON, Literal
from ...domain.chat.tools import ALL_TYPES, Schema, Tool, constants, properties, types
from .json_schema import restated, restricts_nothing
from .lark import ANY_TEXT, literal, regex
from .markup import Markup

_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
_UNIONS = ("$ref", "anyOf", "enum", "const")
_RARE = (
    *("allOf", "oneOf", "not", "if", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_CONSTRAINTS = {key for keys in _KEYWORDS.values() for key in keys} | {*_UNIONS}
# With no flexible whitespace, its lexemes can stand beside ours.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PYTHON = {"true": "True", "false": "False", "null": "None"}
_FREE_KEY = f"/{BARE_KEY}/"
_FREE_QUOTED_KEY = r'/"[^"\\\x00-\x1f\x7f]{0,256}"/'
# The width of a rule's parameter, which has a bit for each property that has been written.
_TRACKED = 64
_MOST_DELEGATED = 1 << 22


class Members(NamedTuple):
    """How an object is written. `member` takes the key, or None for any that is not `declared`."""

    opening: str
    member: Callable[[str | None, object, list[str]], str]
    separator: str
    closing: str


class ValueRules:
    def __init__(self, markup: Markup, tool: Tool, notation: Literal, *, python: bool) -> None:
        """With `python`, the constants may be spelled as in Python too."""
        self._markup, self._rules, self._tool = markup, markup.rules, tool
        self._notation, self._python = notation, python
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Schema]] = []
        self._anything: Schema = {}

    def value(self, schema: object) -> str:
        """Its rule is written by `finish`, so that no chain of references deepens the stack."""
        schema = schema if isinstance(schema, dict) and schema else self._anything
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.new_name()
            self._waiting.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def finish(self) -> None:
        for name, schema in self._waiting:
            self._rules.define(name, self._body(schema))

    def arguments(self, members: Members) -> str:
        schema, is_json = self._tool.arguments, self._notation == JSON and not self._python
        is_union = len(self._tool.branches(whole := self._tool.schema)) > 1
        is_rare = is_union or self._is_rare(whole) or self._is_rare(schema)
        if is_rare and is_json and (rule := self._delegate(whole | {"type": "object"})):
            return rule
        self.expect_plain(whole, schema)
        if is_union:
            self._let_go("its arguments must be one object in the model's format, and no union")
        return self._object(schema, members, closed="properties" in schema)

    def expect_plain(self, *schemas: object) -> None:
        """For where only the common keywords are enforced."""
        for schema in (each for each in schemas if isinstance(each, dict)):
            if "$ref" in schema and self._tool.resolve(schema["$ref"]) is None:
                self._let_go("a $ref must name a part of the same schema")
            named = schema.get("type", [])
            if not ALL_TYPES.issuperset(map(str, named if isinstance(named, list) else [named])):
                self._let_go(f"a type must be one of {', '.join(sorted(ALL_TYPES))}")
            if self._is_rare(schema):
                keywords = ", ".join(sorted(self._keywords(schema)))
                self._let_go(f"the model's format has no rule for {keywords} here")

    def members(self, notation: Literal, *, top: bool) -> Members:
        text, bare = self._markup.text, notation.quote or (top and notation != JSON)

        def member(key: str | None, schema: object, declared: list[str]) -> str:
            spell = notation.key if bare else JSON.write
            any_key = _FREE_KEY if bare else _FREE_QUOTED_KEY
            name = self.key(key, declared, spell, any_key)
            return f"{self._rules.terminal(name)} {text(notation.assign)} {self.value(schema)}"

        opening, closing = tuple(notation.brackets)
        return Members(text(f"{opening}~"), member, self._comma, text(f"~{closing}"))

    def key(
        self,
        key: str | None,
        declared: list[str],
        spell: Callable[[str], str] = str,
        any_key: str = _FREE_KEY,
    ) -> str:
        if key is not None:
            return literal(spell(key))
        taken = " | ".join(literal(spell(each)) for each in declared if spell(each))
        return f"({any_key} & ~({taken}))" if taken else any_key

    def raw_string(self, schema: Schema, before: str, after: str, padding: str = "") -> str:
        """A string with no escapes, which runs to the first `after`. Both are in Lark."""
        limits, pad = [], literal(padding)
        if (listed := constants(schema)) is not None:
            texts = (literal(each) or "/(?:)/" for each in listed if isinstance(each, str))
            limits.append(f"({' | '.join(texts)})")
        if counts := _counts(schema, "minLength", "maxLength"):
            limits.append(f"/(?s:.{{{counts[0]},{counts[1]}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            left, right = "(?s:.*)" * (pattern[:1] != "^"), "(?s:.*)" * (pattern[-1:] != "$")
            found = regex(f"{left}(?:{pattern.removeprefix('^').removesuffix('$')}){right}")
            limits += [found] if self._compiles(found) else []
        if not limits:
            return self._rules.lazy(f"{before} {ANY_TEXT} {after}")
        limits += [] if listed else [f"~({ANY_TEXT} {after} {ANY_TEXT})"]
        return self._rules.lazy(f"{before} {pad} ({' & '.join(limits)}) {pad} {after}")

    @functools.cached_property
    def _comma(self) -> str:
        return self._markup.text(f"~{self._notation.separator}")

    def _body(self, schema: Schema) -> str:
        if self._is_rare(schema) and not self._notation.quote and (rule := self._delegate(schema)):
            return rule
        self.expect_plain(schema)
        if "$ref" in schema:
            return self.value(self._tool.resolve(schema["$ref"]))
        if (branches := self._tool.branches(schema)) and branches[0] is not schema:
            listings = map(schema.get, ("anyOf", "oneOf", "allOf"))
            union = next(each for each in listings if each and isinstance(each, list))
            return " | ".join(self.value(each) for each in union if each is not False)
        if listed := constants(schema):
            return self._rules.terminal(" | ".join(map(self._constant, listed)))
        kinds = types(schema) or types({})
        kinds -= {"integer"} if "number" in kinds else set()
        return " | ".join(self._typed(schema, kind) for kind in sorted(kinds))

    def _typed(self, schema: Schema, kind: str) -> str:
        text, quote = self._markup.text, literal(self._notation.quote)
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            return self._rules.terminal(" | ".join(map(self._constant, values)))
        if kind == "object":
            notation = self._notation if self._notation.quote else JSON
            members = self.members(notation, top=False)
            return self._object(schema, members, closed=bool(properties(schema)))
        if kind == "array":
            least, most = _counts(schema, "minItems", "maxItems") or (0, "")
            item, items = self.value(schema.get("items")), ""
            if most != 0 and schema.get("items") is not False:
                more = f"{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}"
                rest = "" if most == 1 else f"({self._comma} {item}){{{more}}}"
                items = f"({item} {rest}){'' if least else '?'}"
            return f"{text('[~')} {items} {text('~]')}"
        if kind == "string" and quote:
            return self.raw_string(schema, quote, quote)
        keys = _KEYWORDS["string" if kind == "string" else "number"]
        leaf: Schema = {"type": kind}
        limited = leaf | {key: schema[key] for key in keys if key in schema}
        return self._delegate(limited) or self._delegate(leaf, always=True)

    def _constant(self, value: object) -> str:
        text = self._notation.write(value)
        other = _PYTHON.get(text) if self._python else None
        return f"{literal(text)} | {literal(other)}" if other else literal(text)

    def _object(self, schema: Schema, members: Members, *, closed: bool) -> str:
        """Each property at most once, in any order. Others only where the schema provides them."""
        rules, others = self._rules, schema.get("additionalProperties", not closed)
        named = schema.get("required")
        required = dict.fromkeys(
            k for k in (named if isinstance(named, list) else ()) if k == str(k)
        )
        schemas = dict.fromkeys(required, others) | properties(schema)
        declared = list(schemas)
        wanted = [key for key in declared if key in required or schemas[key] is not False]
        written = [rules.rule(members.member(key, schemas[key], declared)) for key in wanted]
        # Past what can be tracked, required ones come first and in order, and others may repeat.
        excess = max(0, len(required) - _TRACKED)
        fixed, tracked = written[:excess], written[excess : excess + _TRACKED]
        free = written[excess + _TRACKED :]
        if others is not False:
            free.append(rules.rule(members.member(None, others, declared)))
        separator, count = members.separator, len(required) - excess
        one_free = rules.rule(" | ".join(free)) if free else ""
        more_free = rules.rule(f"({separator} {one_free})*") if free else ""
        rest, closing = rules.new_name(), rules.rule(members.closing)
        after = f"{rest}::0x0" if tracked else closing
        starts = [f"{each} {more_free} {rest}::{1 << bit:#x}" for bit, each in enumerate(tracked)]
        starts += [f"{one_free} {more_free} {after}"] if free else []
        starts += [] if count else [closing]
        if fixed:
            starts = [f"{f' {separator} '.join(fixed)} {more_free} {after}"]
        if tracked:
            comma = rules.rule(separator) if separator else ""
            steps = [
                f"{comma} {each} {more_free} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, each in enumerate(tracked)
            ]
            end = f"{closing} %if is_ones([0:{count}])" if count else closing
            rules.define(f"{rest}::_", " | ".join([end, *steps]))
        return f"{members.opening} {rules.rule(' | '.join(starts))}"

    def _is_rare(self, schema: Schema) -> bool:
        keys = self._keywords(schema)
        joined = len(keys) > 1 or ("type" in schema and keys & {"$ref", "anyOf"})
        tuples = isinstance(schema.get("items"), list)
        return bool(keys & {*_RARE} or (keys & {*_UNIONS} and joined) or tuples)

    def _keywords(self, schema: Schema) -> set[str]:
        known = schema.keys() & {*_CONSTRAINTS, *_RARE}
        return {key for key in known if not restricts_nothing(key, schema)}

    def _delegate(self, schema: Schema, *, always: bool = False) -> str:
        """A rule from llguidance's compiler, or "" if that fails and the tool is not strict."""
        try:
            if self._rules.size > _MOST_DELEGATED and not always:
                raise ValueError("the tools' schemas are too large together")
            if '"$ref"' in json.dumps(schema):
                root = _moved({k: v for k, v in self._tool.schema.items() if k != "$id"})
                schema = {"allOf": [_moved(schema)], "$defs": {"root": root}}
            body = f"%json {json.dumps(restated(schema) | {'x-guidance': _SPACING})}"
        except ValueError as error:
            self._let_go(str(error))
            return ""
        return self._rules.rule(body) if self._compiles(body) else ""

    def _compiles(self, body: str) -> bool:
        if fault := _fault(body):
            self._let_go(fault)
        return not fault

    def _let_go(self, reason: str) -> None:
        if self._tool.strict:
            raise ValueError(f"the strict tool {self._tool.name}: {reason}")


def _fault(body: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {body}")
    return messages[0].partition("\n")[0] if failed else ""


def _counts(schema: Schema, low: str, high: str) -> tuple[int, int | str] | None:
    """The most is "" if there is none. Bounds that make no sense count as absent."""
    least, most = (
        n if type(n := schema.get(k)) is int and 0 <= n < 1 << 30 else -1 for k in (low, high)
    )
    if most < max(least, 0):
        return (least, "") if least > 0 else None
    return max(least, 0), most


def _moved(schema: object) -> object:
    """A copy whose references hold once the tool's schema stands under `$defs`."""
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = f"#/$defs/root{target[1:]}"
    return moved
