"""The tokens that a tokenizer's settings add or name, merged as transformers merges them."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from . import folder as files

# In the order in which those that the vocabulary lacks get their ids.
_STANDARD = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


class AddedTokens:
    def __init__(
        self, folder: Path, config: Fields, stored: Tokenizer, defaults: Mapping[str, str | None]
    ) -> None:
        self._stored = stored
        older = Fields({}, files.SPECIAL_TOKENS)
        if not files.lists_added_tokens(config):
            older = files.read_json(folder / files.SPECIAL_TOKENS)
        self._named = _named(config, older, defaults)
        # A class's own tokens stay special though the config gives their names to others.
        self._unnamed = _unnamed(config, older) or [
            AddedToken(text, special=True)
            for name, text in defaults.items()
            if text and name in self._named and name not in _STANDARD
        ]
        self.names = {name: token.content for name, token in self._named.items()}
        """`bos_token` and the like."""
        self.special = [*self.names.values(), *(token.content for token in self._unnamed)]
        if files.lists_added_tokens(config):
            listed = config.section("added_tokens_decoder")
            self._source = listed.source
            self._numbered = {
                int(number): _token(listed, number, listed[number])
                for number in filter(str.isdecimal, listed)
            }
        else:
            listed = files.read_json(folder / files.ADDED_TOKENS)
            self._source = listed.source
            special = {*map(self.names.get, _STANDARD), *_texts(_listed(config, older))}
            self._numbered = {
                listed.count(text, low=0): AddedToken(text, special=text in special)
                for text in listed
            } | stored.get_added_tokens_decoder()

    def add_to(self, tokenizer: Tokenizer) -> None:
        numbered = sorted(self._numbered.items())
        stored_ids = [self._stored.token_to_id(token.content) for _, token in numbered]
        tokens = [token for _, token in numbered]
        known = {*_texts([*tokens, *tokenizer.get_added_tokens_decoder().values()])}
        tokens += [t for t in (*self._named.values(), *self._unnamed) if t.content not in known]
        for token in tokens:
            if token.content in self.names.values():
                token.special = True
        tokenizer.add_tokens(tokens)
        for (number, token), stored_id in zip(numbered, stored_ids, strict=True):
            # The library counts on from its last id, whatever id the model was trained with.
            if (given := tokenizer.token_to_id(token.content)) not in (number, stored_id):
                raise HexinferError(
                    f"{self._source} gives {token.content!r} the id {number}, and with "
                    f"{files.TOKENIZER} it gets {given}. Use the files of one model."
                )


def _named(
    config: Fields, older: Fields, defaults: Mapping[str, str | None]
) -> dict[str, AddedToken]:
    found: dict[str, AddedToken | None] = dict.fromkeys(_STANDARD)
    found |= {name: AddedToken(text, special=True) for name, text in defaults.items() if text}
    own: dict[str, AddedToken] = {}
    for source in (config, older):
        for name, value in source.items():
            if name in _STANDARD or (name in defaults and value is None):
                found[name] = None if value is None else _token(source, name, value)
            elif not name.endswith("_token") or name in ("add_bos_token", "add_eos_token"):
                continue
            elif isinstance(value, str):
                (own if source is config else found)[name] = _token(source, name, value)
            elif isinstance(value, Mapping) and (source is older or "__type" in value):
                found[name] = _token(source, name, value)
    own |= _by_name(config, _extra_key(config))
    own = own or _by_name(config, "model_specific_special_tokens")
    named = found | own | _by_name(older, _EXTRA)
    return {name: token for name, token in named.items() if token is not None}


def _unnamed(config: Fields, older: Fields) -> list[AddedToken]:
    if isinstance(config.raw(_extra_key(config)), list) or isinstance(older.raw(_EXTRA), list):
        return _listed(config, older)
    return _in_list(older if _ADDITIONAL in older else config, _ADDITIONAL)


def _listed(config: Fields, older: Fields) -> list[AddedToken]:
    return [*_in_list(config, _extra_key(config)), *_in_list(older, _EXTRA)]


def _extra_key(config: Fields) -> str:
    """transformers 4 called the list additional."""
    return _ADDITIONAL if _ADDITIONAL in config and not config.raw(_EXTRA) else _EXTRA


def _by_name(source: Fields, key: str) -> dict[str, AddedToken]:
    values = source.raw(key)
    entries = values.items() if isinstance(values, Mapping) else ()
    return {name: _token(source, f"{key}: {name}", value) for name, value in entries}


def _in_list(source: Fields, key: str) -> list[AddedToken]:
    values = source.raw(key)
    if not isinstance(values, list | Mapping | None):
        raise HexinferError(f"{source.source}: {key} must list tokens, not {brief(values)}.")
    return [_token(source, key, value) for value in values] if isinstance(values, list) else []


def _token(source: Fields, key: str, value: object) -> AddedToken:
    """transformers writes one as a string or as an object."""
    if isinstance(value, str):
        return AddedToken(value, special=True)
    entry = Fields(value, f"{source.source}: {key}")
    flags = {name: entry.flag(name) for name in _FLAGS if entry.has(name)}
    if source.source == files.SPECIAL_TOKENS:
        flags["special"] = True
    return AddedToken(entry.text("content"), **flags)


def _texts(tokens: list[AddedToken]) -> list[str]:
    return [token.content for token in tokens]
