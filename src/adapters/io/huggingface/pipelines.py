"""How each of transformers' tokenizer classes splits text.

All but `AS_STORED` take only the vocabulary, the merges and the post-processor from
`tokenizer.json`, and replace the rest.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ....domain.json_fields import Fields
from .word_patterns import cased_words, words

AS_STORED = "TokenizersBackend"

SPACE = "▁"
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_TEKKEN_MIN_VOCABULARY = 100_001


class Pipeline(NamedTuple):
    configure: Callable[[Tokenizer, Fields], None] | None
    """Sets up a bare tokenizer. None keeps the file's."""
    tokens: Mapping[str, str | None]
    """The special tokens that a config need not name."""
    byte_fallback: bool = False
    uses_unk: bool = False
    wrapping: tuple[str, ...] | None = None
    """The tokens to put before a text, in place of the file's post-processor."""
    resets_special_tokens: bool = False
    """Every token that the config calls special loses its other flags, such as `lstrip`."""
    model: type[models.Model] = models.BPE
    closing: tuple[str, ...] = ()
    """With `wrapping`, the tokens to put after a text."""
    between: tuple[str, ...] = ()
    """And those between the two texts of a pair."""


def sentencepiece_decoder(*, strip: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strip else steps)


def _llama(tokenizer: Tokenizer, config: Fields) -> None:
    prefix = config.flag("add_prefix_space", True)
    # Legacy files put a space after every special token too.
    scheme = ("always" if config.flag("legacy", False) else "first") if prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(strip=prefix)


def _code_llama(tokenizer: Tokenizer, config: Fields) -> None:
    scheme = "first" if config.flag("add_prefix_space", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(strip=True)


def _gemma(tokenizer: Tokenizer, config: Fields) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = sentencepiece_decoder(strip=False)


def _gpt2(tokenizer: Tokenizer, config: Fields) -> None:
    prefix = config.flag("add_prefix_space", False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.decoder = decoders.ByteLevel()


def _gpt_neox(tokenizer: Tokenizer, config: Fields) -> None:
    _gpt2(tokenizer, config)
    tokenizer.normalizer = normalizers.NFC()


def _qwen(letters: str, tokenizer: Tokenizer, config: Fields) -> None:
    prefix = config.flag("add_prefix_space", False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            split_on(words(letters)),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()


def _bert(tokenizer: Tokenizer, config: Fields) -> None:
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.flag("strip_accents") if config.has("strip_accents") else None,
        lowercase=config.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def _xlm_roberta(tokenizer: Tokenizer, config: Fields) -> None:
    scheme = "always" if config.flag("add_prefix_space", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def split_on(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def wrap(
    tokenizer: Tokenizer,
    before: Sequence[str],
    after: Sequence[str] = (),
    between: Sequence[str] = (),
) -> None:
    """Sets the special tokens that go around a text, and between a pair. Its second has type 1."""
    # The template has a syntax of its own, so a token's text stays out of it.
    names = {text: f"t{place}" for place, text in enumerate((*before, *between, *after))}
    first, middle, last = ([names[text] for text in each] for each in (before, between, after))
    tokenizer.post_processor = processors.TemplateProcessing(
        [*first, "$A", *last],
        [*first, "$A", *middle, *(f"{name}:1" for name in ("$B", *last))],
        special_tokens=[
            {"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
            for text, name in names.items()
        ],
    )


_END = "<|endoftext|>"
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_GPT2_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END, "pad_token": None}
_QWEN_TOKENS = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}
_ROBERTA_TOKENS = {
    "sep_token": "</s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}

PIPELINES = {
    AS_STORED: Pipeline(None, {}),
    "LlamaTokenizer": Pipeline(_llama, _LLAMA_TOKENS, byte_fallback=True),
    "CodeLlamaTokenizer": Pipeline(
        _code_llama,
        _LLAMA_TOKENS | _INFILLING_TOKENS,
        byte_fallback=True,
        uses_unk=True,
        wrapping=("bos_token",),
    ),
    "GemmaTokenizer": Pipeline(_gemma, _GEMMA_TOKENS, byte_fallback=True, uses_unk=True),
    "GPT2Tokenizer": Pipeline(_gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": Pipeline(
        _gpt_neox, _GPT2_TOKENS | {"pad_token": "<|padding|>"}, wrapping=()
    ),
    "Qwen2Tokenizer": Pipeline(
        functools.partial(_qwen, r"\p{L}"), _QWEN_TOKENS, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": Pipeline(functools.partial(_qwen, r"\p{L}\p{M}"), _QWEN_TOKENS),
    "BertTokenizer": Pipeline(
        _bert,
        _BERT_TOKENS,
        model=models.WordPiece,
        wrapping=("cls_token",),
        closing=("sep_token",),
        between=("sep_token",),
    ),
    "XLMRobertaTokenizer": Pipeline(
        _xlm_roberta,
        _LLAMA_TOKENS | _ROBERTA_TOKENS,
        model=models.Unigram,
        wrapping=("bos_token",),
        closing=("eos_token",),
        between=("eos_token", "eos_token"),
    ),
}


def fix_mistral_regex(tokenizer: Tokenizer, model: Fields) -> None:
    """Before release 5, transformers converted Mistral's Tekken files with the wrong pattern."""
    major = model.text("transformers_version", "").partition(".")[0]
    stored = tokenizer.pre_tokenizer
    if (
        (major.isdecimal() and int(major) >= 5)
        or model.text("model_type", "mistral") not in _MISTRAL_TYPES
        or stored is None
        or tokenizer.get_vocab_size() < _TEKKEN_MIN_VOCABULARY
    ):
        return
    if isinstance(stored, pre_tokenizers.Sequence):
        stored[0] = split_on(cased_words())
        return
    if isinstance(stored, pre_tokenizers.Metaspace):
        stored = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split_on(cased_words()), stored])
