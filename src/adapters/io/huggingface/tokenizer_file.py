"""Reading `tokenizer.json`, with the corrections that transformers takes from its config."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(path: Path, config: Fields) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise HexinferError(f"Cannot read {path}: {error}. Fetch it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if config.text("tokenizer_class", "").startswith("LlamaTokenizer"):
        _update_sentencepiece(tokenizer, config)
    _add_listed_tokens(tokenizer, config.section("added_tokens_decoder"))
    return tokenizer


def _update_sentencepiece(tokenizer: Tokenizer, config: Fields) -> None:
    """Llama 2's generation of files put a space after every special token, which is a fault."""
    if tokenizer.normalizer is None or tokenizer.normalizer.normalize_str("a b") != "▁a▁b":
        return
    scheme = "always" if config.flag("legacy", False) else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme if config.flag("add_prefix_space", True) else "never", split=False
    )


def _add_listed_tokens(tokenizer: Tokenizer, listed: Fields) -> None:
    """Some models list tokens in the config that their `tokenizer.json` lacks."""
    known = tokenizer.get_added_tokens_decoder()
    for number in sorted(filter(str.isdecimal, listed), key=int):
        if int(number) in known:
            continue
        entry = listed.section(number)
        flags = {name: entry.flag(name) for name in _TOKEN_FLAGS if entry.has(name)}
        text = entry.text("content")
        tokenizer.add_tokens([AddedToken(text, **flags)])
        if tokenizer.token_to_id(text) != int(number):
            raise HexinferError(
                f"{entry.source} is {text!r}, to which tokenizer.json gives the id "
                f"{tokenizer.token_to_id(text)}. Use the two files of one model."
            )
