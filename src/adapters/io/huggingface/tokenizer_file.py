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
        if not isinstance(stored.model, pipeline.model):
            raise HexinferError(
                f"The tokenizer_class is {name}, which needs a {pipeline.model.__name__} model, "
                f"and {path} has a {type(stored.model).__name__} one. Set it to {AS_STORED} in "
                f"{config.source}."
            )
        tokenizer = _bare(stored, pipeline, added.names)
        pipeline.configure(tokenizer, config)
    added.add_to(tokenizer)
    if pipeline.resets_special_tokens:
        tokenizer.add_tokens([AddedToken(text, special=True) for text in added.special])
    if pipeline.wrapping is not None:
        places = (pipeline.wrapping, pipeline.closing, pipeline.between)
        wrap(tokenizer, *([added.names[n] for n in names if n in added.names] for names in places))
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
    """Only the file's vocabulary, merges and post-processor, and a Unigram's character map."""
    model = stored.model
    if isinstance(model, models.BPE):
        model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
        model.ignore_merges = False
        model.byte_fallback = model.fuse_unk = pipeline.byte_fallback
        model.unk_token = names.get("unk_token") if pipeline.uses_unk else None
    tokenizer = Tokenizer(model)
    if isinstance(model, models.Unigram) and stored.normalizer is not None:
        tokenizer.normalizer = stored.normalizer
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer
