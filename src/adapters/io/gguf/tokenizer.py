"""The tokenizer that a file describes: byte-level BPE, or SentencePiece's BPE."""

from collections.abc import Callable
from functools import partial

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ..huggingface.chat_template import ChatTemplates
from ..huggingface.pipelines import SPACE, sentencepiece_decoder, split_on, wrap
from ..huggingface.tokenizer import FastTokenizer
from .contents import Contents
from .encoder_tokenizers import ENCODER_MODELS
from .header import damaged
from .pre_tokenizers import PRE_TOKENIZERS
from .vocabulary import Kind, Vocabulary

_CURE = "Name the original model with --tokenizer."
_LONGEST_PIECE = 256
_PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def read_tokenizer(contents: Contents, vocabulary: Vocabulary) -> FastTokenizer | None:
    keys, named = vocabulary.keys, vocabulary.named
    model = keys.text("model", "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in (*_MODELS, *ENCODER_MODELS):
        raise HexinferError(f"{contents.name} has the unknown tokenizer {brief(model)}. {_CURE}")
    if not vocabulary.tokens:
        raise damaged(contents.name, "its tokenizer has no tokens")
    try:
        if model in ENCODER_MODELS:
            tokenizer = ENCODER_MODELS[model](vocabulary)
        else:
            tokenizer, adds_bos = _MODELS[model](vocabulary, _ids(vocabulary))
    except HexinferError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(contents.name, f"its tokenizer does not build ({error})") from None
    # No file has the flag by which Phi-3's tokens swallow the whitespace after them.
    strips = (contents.metadata.raw("general.architecture"), model) == ("phi3", "llama")
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != Kind.USER_DEFINED,
                normalized=False,
                rstrip=strips and text not in _PHI3_KEEP_SPACE,
            )
            for text, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    if model in _MODELS:
        before, after = (
            [named[name]] if keys.flag(f"add_{name}", default) and name in named else []
            for name, default in (("bos_token", adds_bos), ("eos_token", False))
        )
        wrap(tokenizer, before, after)
    return FastTokenizer(tokenizer, named, ChatTemplates(_templates(contents), named))


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the padding up to the embedding table's size. Of equal texts, the first counts."""
    count = len(vocabulary.tokens)
    while count and vocabulary.kinds[count - 1] == Kind.UNUSED:
        count -= 1
    return dict(zip(vocabulary.tokens[:count][::-1], reversed(range(count)), strict=True))


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    keys = vocabulary.keys
    if (name := keys.text("pre", "default")) not in PRE_TOKENIZERS:
        raise HexinferError(
            f"{keys.source}.pre is {brief(name)}, a pre-tokenizer that hexinfer does not know. "
            f"{_CURE}"
        )
    pre = PRE_TOKENIZERS[name]
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(keys, ids), ignore_merges=pre.whole_words))
    if keys.flag("normalizer.nfc", pre.nfc):
        tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(split_on, pre.patterns), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre.adds_bos


def _listed_merges(keys: Fields, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in keys.texts("merges")]
    # The library panics on some of these.
    if stray := next((pair for pair in merges if pair[0] + pair[1] not in ids), None):
        raise ValueError(f"the merge {brief(stray)} makes no token")
    return merges


def _sentencepiece(
    vocabulary: Vocabulary, ids: dict[str, int], *, gemma4: bool = False
) -> tuple[Tokenizer, bool]:
    """Gemma 4's lists its merges, and has no scores to find them by."""
    unknown = vocabulary.named.get("unk_token")
    merges = _listed_merges(vocabulary.keys, ids) if gemma4 else _merges(vocabulary, ids)
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefix = vocabulary.keys.flag("add_space_prefix", not gemma4)
    spaces = normalizers.Replace(" ", SPACE)
    if vocabulary.keys.has(key := "metaspace.prepend_scheme"):
        scheme = vocabulary.keys.choice(key, ("always", "first", "never"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        prefix = scheme != "never"
    else:
        steps = [normalizers.Prepend(SPACE), spaces] if prefix else [spaces]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = sentencepiece_decoder(strip=prefix)
    return tokenizer, True


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, the highest score first."""
    scores = vocabulary.each("scores", float, 0.0)
    pieces = [
        vocabulary.tokens[token]
        for token in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        if vocabulary.kinds[token] == Kind.NORMAL
    ]
    return [
        (left, right)
        for piece in pieces
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
    ]


def _templates(contents: Contents) -> dict[str, str]:
    key = "tokenizer.chat_template"
    default = {"default": contents.metadata[key]} if contents.metadata.has(key) else {}
    templates = Fields({**contents.section(key), **default}, f"{contents.name}: {key}")
    return {name: templates.text(name) for name in templates}


_MODELS: dict[str, Callable[[Vocabulary, dict[str, int]], tuple[Tokenizer, bool]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": partial(_sentencepiece, gemma4=True),
}
