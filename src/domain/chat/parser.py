"""From a model's text to one stream of events: its reasoning, its content and its calls."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from ..requests.outputs import CompletionOutput, OutputDelta, ToolCall
from .arguments import ArgumentReader
from .formats import ReasoningFormat
from .reply import Event, Part, Phase, Reply
from .scanner import Reading, Scanner

_NEWLINES = re.compile(r"\n*")


class ReplyParser:
    """Text that turns out not to be a call of one of the tools is content, unchanged."""

    def __init__(self, reply: Reply, new_id: Callable[[], str]) -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        """The pieces that were fed during the reasoning."""
        self._reply, self._form, self._new_id = reply, reply.format.calls, new_id
        self._tools = {tool.name: tool for tool in reply.choice.tools}
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._open: Part | None = None
        self._cut_short = False
        self._reading = self._read()

    def read(self, output: OutputDelta | CompletionOutput) -> list[Event]:
        finish = output.finish_reason
        self._cut_short = finish == "length" or isinstance(output.stop_reason, str)
        return self.feed(output.text, last=finish is not None)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """Returns what is now certain."""
        self._scanner.feed(text, last=last)
        before = self._open
        next(self._reading, None)
        self.reasoning_tokens += any(p and p.kind == "reasoning" for p in (before, self._open))
        if last:
            self._stop()
        events, self._events = self._events, []
        return events

    def fill(self, output: CompletionOutput) -> None:
        """Reads a whole answer, and sets the fields for its parts."""
        self.read(output)
        output.content, output.reasoning = self._text("content"), self._text("reasoning") or None
        output.tool_calls = [ToolCall(p.id, p.name, p.text) for p in self.parts if p.kind == "call"]

    @property
    def made_calls(self) -> bool:
        """A call whose arguments are broken was not made."""
        calls = [part for part in self.parts if part.kind == "call"]
        return bool(calls) and all(call.arguments is not None for call in calls)

    def _text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def _read(self) -> Reading[None]:
        reply, scanner = self._reply, self._scanner
        form, reasons = reply.reasoning, reply.phase is Phase.REASONING
        channels = form.channels if form else ()
        while True:
            if form and (reasons or (yield from self._opens_reasoning(form))):
                reasons = False
                yield from self._reasoning(form)
                if channels:
                    continue
            while (yield from self._calls(self._starts(first=True))):
                pass
            yield from scanner.take(channels)
            if not (yield from self._content([form.closing] if form and channels else [])):
                return

    def _opens_reasoning(self, form: ReasoningFormat) -> Reading[bool]:
        scanner, reply = self._scanner, self._reply
        if (yield from scanner.take([f"~{form.opening}"])):
            if form.opening.endswith("\n"):
                yield from scanner.skip(_NEWLINES)
            return True
        if not form.may_omit_opening or reply.structure or reply.choice.required:
            return False
        pieces: list[str] = []
        closed = yield from scanner.until([form.closing], pieces.append)
        scanner.unread("".join(pieces))
        return bool(closed) or self._cut_short

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        yield from self._scanner.until([form.closing], lambda text: self._add("reasoning", text))
        yield from self._scanner.take([form.closing])
        self._stop()
        yield from self._scanner.skip(_NEWLINES)

    def _content(self, closings: list[str]) -> Reading[bool]:
        """Returns whether another message follows."""
        scanner = self._scanner
        starts = [] if self._reply.is_json_or_calls else self._starts(first=False)
        while (yield from scanner.until(starts + closings, lambda t: self._add("content", t))):
            if (yield from scanner.take(closings)):
                return True
            if not (yield from self._calls(starts)):
                self._add("content", scanner.advance(1))
        return False

    def _starts(self, *, first: bool) -> list[str]:
        form = self._form
        openings = [form.opening + form.before] if form.opening else []
        openings += [""] if form.bare and first else []
        return [f"~{each}{head}" for each in openings for head in form.heads if self._tools]

    def _calls(self, starts: Sequence[str]) -> Reading[bool]:
        """Reads a run of calls, if one begins here."""
        scanner, form = self._scanner, self._form
        if not (yield from self._call(starts)):
            return False
        more = [] if form.separator is None else [form.separator + head for head in form.heads]
        while not (form.closing and (yield from scanner.take([form.closing]))):
            if not (yield from self._call(more)):
                scanner.drop_cut([form.closing, *more])
                break
        yield from scanner.skip()
        return True

    def _call(self, starts: Sequence[str]) -> Reading[bool]:
        scanner, form = self._scanner, self._form
        found = yield from scanner.peek(starts)
        if not found or found.name not in self._tools:
            return False
        scanner.advance(found.length)
        wanted = self._reply.choice.parallel or all(part.kind != "call" for part in self.parts)
        if wanted:
            self._start(Part("call", found.name, self._new_id()))
        write = self._write if wanted else len
        yield from ArgumentReader(scanner, form, self._tools[found.name], write).read()
        self._stop()
        tails = [f"~{tail}" for tail in form.tails]
        if not (yield from scanner.take(tails)):
            scanner.drop_cut(tails)
        return True

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if text and not (self._open and self._open.kind == kind):
            self._start(Part(kind))
        self._write(text)

    def _start(self, part: Part) -> None:
        self._stop()
        self._open = part
        self.parts.append(part)
        self._events.append(Event("start", part))

    def _write(self, text: str) -> None:
        if text and (part := self._open):
            part.pieces.append(text)
            if self._events and self._events[-1].step == "delta":
                text = self._events.pop().text + text
            self._events.append(Event("delta", part, text))

    def _stop(self) -> None:
        if self._open:
            self._events.append(Event("stop", self._open))
            self._open = None
