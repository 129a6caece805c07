"""The patterns by which many byte-level tokenizers split text into words."""

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def words(letters: str = r"\p{L}", digits: str = r"\p{N}") -> str:
    """GPT-4's, which Llama 3 and Qwen vary."""
    return (
        rf"{CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{WHITESPACE}"
    )


def cased_words(digits: str = r"\p{N}", ending: str = "") -> str:
    """GPT-4o's and Mistral's, in which a capital starts a word."""
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}"
    )
