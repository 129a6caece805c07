"""How each byte-level BPE splits text, by the name in `tokenizer.ggml.pre`.

These are the source tokenizers' own patterns, which llama.cpp's only come close to.
"""

from typing import NamedTuple

from ..huggingface.word_patterns import (
    CONTRACTION,
    WHITESPACE,
    cased_words,
    words,
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces of the one before."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    nfc: bool = False
    adds_bos: bool = False
    """For a file that does not say."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"
_CL100K = (words(digits=_THREE_DIGITS),)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + WHITESPACE,
)
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+|"
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    f"[\u3105-\u312f]+|{_HAN_AND_KANA}",
    cased_words(ending=f"{CONTRACTION}?"),
)

_BY_NAMES = {
    "gpt-2 phi-2 gigachat mellum exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((r"\p{N}", _GPT2)),
    "command-r": PreTokenizer((r"\p{N}", _GPT2), nfc=True),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer(_CL100K, whole_words=True, adds_bos=True),
    "glm4": PreTokenizer(_CL100K, whole_words=True),
    "dbrx smaug-bpe": PreTokenizer(_CL100K),
    "qwen2 deepseek-r1-qwen": PreTokenizer((words(),), nfc=True),
    "qwen35": PreTokenizer((words(r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((cased_words(),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        (cased_words(_THREE_DIGITS, f"{CONTRACTION}?"),)
    ),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "youtu": PreTokenizer(_YOUTU, whole_words=True),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
