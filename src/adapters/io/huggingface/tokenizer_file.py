"""Reading `tokenizer.json`, with the changes that transformers takes from the files beside it."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, models

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from . import folder as files
from .added_tokens import AddedTokens
from .pipelines import AS_STORED, PIPELINES, Pipeline, fix_mistral_regex, wrap
from .tokenizer_class import tokenizer_class

# Each makes transformers build the tokenizer from something other than tokenizer.json.
_OTHER_SOURCES = ("fast_tokenizer_files", "gguf_file", "init_inputs")


def read_tokenizer(folder: Path, config: Fields) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the texts of `bos_token` and the like."""
    for key in filter(config.raw, _OTHER_SOURCES):
        raise HexinferError(
            f"{config.source}: {key} is not supported. Remove it if {files.TOKENIZER} is the "
            "model's tokenizer."
        )
    path, model = folder / files.TOKENIZER, files.read_json(folder / files.CONFIG)
    try:
        definition = path.read_text("utf-8-sig")
        stored = Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise HexinferError(f"Cannot read {path}: {error}. Fetch it again.") from None
    name = tokenizer_class(model, config, byte_level='"ByteLevel"' in definition)
    pipeline = PIPELINES[name]
    padding = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    added = AddedTokens(folder, config, stored, {**padding, **pipeline.tokens})

    tokenizer = stored
    if pipeline.configure:
        if not isinstance(stored.model, models.BPE):
            raise HexinferError(
                f"The tokenizer_class is {name}, which needs a BPE model, and {path} has a "
                f"{type(stored.model).__name__} one. Set it to {AS_STORED} in {config.source}."
            )
        tokenizer = _bare(stored, pipeline, added.names)
        pipeline.configure(tokenizer, config)
    added.add_to(tokenizer)
    if pipeline.resets_special_tokens:
        tokenizer.add_tokens([AddedToken(text, special=True) for text in added.special])
    if pipeline.wrapping is not None:
        before = [added.names[name] for name in pipeline.wrapping if name in added.names]
        wrap(tokenizer, before)
    if config.flag("fix_mistral_regex", False):
        fix_mistral_regex(tokenizer, model)
    tokenizer.encode_special_tokens = config.flag("split_special_tokens", False)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, added.names


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Of the library's ways to encode, only the batch ones release the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _bare(stored: Tokenizer, pipeline: Pipeline, names: Mapping[str, str]) -> Tokenizer:
    """Only the file's vocabulary, merges and post-processor."""
    bpe = stored.model
    bpe.dropout = bpe.continuing_subword_prefix = bpe.end_of_word_suffix = None
    bpe.ignore_merges = False
    bpe.byte_fallback = bpe.fuse_unk = pipeline.byte_fallback
    bpe.unk_token = names.get("unk_token") if pipeline.uses_unk else None
    tokenizer = Tokenizer(bpe)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer
