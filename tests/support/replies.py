"""Replies in a model's format, through the parser and the grammar, with no model."""

import json
import random
import re
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from hexinfer.adapters.grammar import LLGuidanceCompiler
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.domain.chat.parser import ReplyParser
from hexinfer.engine.requests.detokenizer import Detokenizer
from support.models import save_byte_tokenizer

END = 257
# As in a real vocabulary, some tokens run across the parts of a call.
SPANNING = ['"}', '",', '")', "\\n", '\\"', "a\\", "></", "x</", "}}", '="x']
EDIT = {
    "name": "edit_file",
    "description": "Changes a file.",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "What to write."},
            "version": {"type": "string", "description": "Its version."},
            "count": {"type": "integer", "description": "How often."},
            "force": {"type": "boolean", "description": "Whether to insist."},
            "options": {"type": "object", "description": "Anything else."},
            "lines": {"type": "array", "items": {"type": "string"}, "description": "More text."},
        },
        "required": ["text"],
    },
}
NOW = {"name": "now", "description": "Tells the time."}


def awkward_arguments(form):
    """Nested JSON, newlines, the format's own closing tags, and strings that look like others."""
    notation = form.arguments
    tags = [form.closing, *form.tails, *(getattr(notation, n, "") for n in ("closing", "quote"))]
    own = " and ".join(tag.strip("~\n") for tag in tags)
    nested = {"a": [1, -2.5e-07, {"b c": 'd"}\n', "e": None}], "f": {}, "g": True, "h": "7"}
    return [
        {"text": "\n  def f():\n\treturn {'a': \"b\\n\"}\n\n", "version": "1.10", "count": 3},
        {"text": f"Write {own} like so: Köln, 中文, 🙂", "version": "007", "force": False},
        {"options": nested, "lines": ["it's", "x, y", "1", ""], "text": "null", "version": ""},
    ]


def parse(reply, pieces):
    """The reasoning, the content and the calls, as the events tell them."""
    parser, parts, is_open = ReplyParser(reply, str), [], False
    for place, piece in enumerate(pieces, start=1):
        for step, part, text in parser.feed(piece, last=place == len(pieces)):
            assert is_open == (step != "start")
            is_open = step != "stop"
            parts += [[part.kind, part.name, ""]] if step == "start" else []
            parts[-1][2] += text
    assert not is_open
    texts = ("".join(t for kind, _, t in parts if kind == k) for k in ("reasoning", "content"))
    return *texts, [(name, text) for kind, name, text in parts if kind == "call"]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def cuts(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


class Speller:
    """A byte vocabulary in which a format's tags are special tokens, and its grammars."""

    def __init__(self, spelling="", **config):
        with tempfile.TemporaryDirectory() as folder:
            save_byte_tokenizer(folder, **config)
            (Path(folder) / "config.json").write_text("{}")
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
            self._bytes = Tokenizer.from_str(tokenizer.to_str())
            tags = re.findall(r"<[^<>\0 =]+>|\[[A-Z_/]+\]", spelling)
            tokenizer.add_special_tokens(sorted(set(tags)))
            tokenizer.add_tokens(SPANNING)
            tokenizer.save(f"{folder}/tokenizer.json")
            self.tokenizer = HuggingFaceModel(folder).tokenizer()
        self._compiler = LLGuidanceCompiler(self.tokenizer)

    def matcher(self, reply):
        return self._compiler.compile(reply, [END])

    def bytewise(self, text):
        """The pieces in which the engine would hand on a text of one token for each byte."""
        detokenizer = Detokenizer(self.tokenizer, [])
        return [detokenizer.push(token) for token in self._by_byte(text)]

    def accepts(self, reply, text):
        """Whether the grammar does, which must not depend on how the text is cut into tokens."""
        results = set()
        for tokens in (self.tokenizer.encode(text, add_special_tokens=False), self._by_byte(text)):
            matcher = self.matcher(reply)
            for token in tokens:
                if not matcher.allowed >> token & 1:
                    results.add(False)
                    break
                matcher.advance(token)
            else:
                results.add(matcher.accepting)
        (result,) = results
        return result

    def babble(self, reply, seed, habits, limit=400):
        """A random walk through the grammar that favours `habits`. None if it does not end."""
        rng, matcher, tokens, planned = random.Random(seed), self.matcher(reply), [], []
        while len(tokens) < limit:
            if matcher.accepting and (matcher.complete or rng.random() < 0.3):
                return self.tokenizer.decode(tokens)
            if not planned and rng.random() < 0.5:
                planned = self.tokenizer.encode(rng.choice(habits), add_special_tokens=False)
            if not (planned and matcher.allowed >> planned[0] & 1):
                allowed = range(matcher.allowed.bit_length())
                planned = [
                    rng.choice([t for t in allowed if matcher.allowed >> t & 1 and t != END])
                ]
            tokens.append(planned.pop(0))
            matcher.advance(tokens[-1])
        return None

    def _by_byte(self, text):
        return [
            t for letter in text for t in self._bytes.encode(letter, add_special_tokens=False).ids
        ]
