"""The tokenizers of encoders' files: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from tokenizers import Tokenizer, models, normalizers

from ....domain.json_fields import Fields
from ..huggingface.pipelines import PIPELINES, SPACE, wrap
from .vocabulary import Kind, Vocabulary


def word_piece(vocabulary: Vocabulary) -> Tokenizer:
    """The converter marks a word's first piece, where BERT marks the others."""

    def spelt(text: str, kind: int) -> str:
        special = kind == Kind.CONTROL or (text.startswith("[") and text.endswith("]"))
        return text if special else text[1:] if text.startswith(SPACE) else f"##{text}"

    texts = map(spelt, vocabulary.tokens, vocabulary.kinds)
    ids, named = {text: token for token, text in enumerate(texts)}, vocabulary.named
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=named.get("unk_token", "[UNK]")))
    keys = vocabulary.keys
    settings = {
        "do_lower_case": keys.raw("normalizer.lowercase"),
        "strip_accents": keys.raw("normalizer.strip_accents"),
    }
    _configure("BertTokenizer", tokenizer, Fields(settings, keys.source))
    end = [named.get("sep_token", "[SEP]")]
    wrap(tokenizer, [named.get("bos_token", "[CLS]")], end, end)
    return tokenizer


def unigram(vocabulary: Vocabulary) -> Tokenizer:
    keys, named = vocabulary.keys, vocabulary.named
    pieces = list(zip(vocabulary.tokens, vocabulary.each("scores", float, 0.0), strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.kinds.index(Kind.UNKNOWN)))
    if isinstance(characters := keys.raw("precompiled_charsmap"), list):
        tokenizer.normalizer = normalizers.Precompiled(bytes(each % 256 for each in characters))
    settings = {"add_prefix_space": keys.raw("add_space_prefix")}
    _configure("XLMRobertaTokenizer", tokenizer, Fields(settings, keys.source))
    end = [named.get("eos_token", "</s>")]
    wrap(tokenizer, [named.get("bos_token", "<s>")], end, end * 2)
    return tokenizer


def _configure(name: str, tokenizer: Tokenizer, settings: Fields) -> None:
    configure = PIPELINES[name].configure
    assert configure
    configure(tokenizer, settings)


ENCODER_MODELS = {"bert": word_piece, "t5": unigram}
"""By `tokenizer.ggml.model`. Each sets its own special tokens around a text."""
