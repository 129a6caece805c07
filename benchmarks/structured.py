"""A made-up tokenizer, and a structured request for a model with random weights."""

import json
import math
import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = "<|end|>"
_PUNCTUATION = ['",', '":', '":"', '","', '{"', '"}', '"]', '["', "},", "],", '},{"', ', "', ': "']
_STRING_TOKENS = 8
_PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "author", "editor"]},
    "active": {"type": "boolean"},
    "note": {"type": "string"},
}
_RECORD = {
    "type": "object",
    "properties": _PERSON,
    "required": [*_PERSON],
    "additionalProperties": False,
}
# Too long to end within a run.
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 20}


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level, like Llama 3's: bytes, numbers to 999, JSON's punctuation and made-up words."""
    draw, bytewise = random.Random(0), pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces = dict.fromkeys(sorted(bytewise.alphabet()))
    pieces |= dict.fromkeys(text.replace(" ", "Ġ") for text in _PUNCTUATION)
    pieces |= dict.fromkeys(map(str, range(1000)))
    while len(pieces) < size - 1:
        word = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 10)))
        pieces[draw.choice(("", "Ġ")) + draw.choice((word, word.title()))] = None
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))


def json_settings(quote: int, size: int) -> dict[str, object]:
    """A list of records. Random weights never close a string, so the quote's token has a bias."""
    return {
        "temperature": 1,
        "structured_outputs": {"json": _SCHEMA},
        "logit_bias": {quote: math.log(size / _STRING_TOKENS)},
    }
