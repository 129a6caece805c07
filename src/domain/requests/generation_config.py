"""`generation_config.json`: what a model suggests to requests, and what it demands of answers."""

import math
from collections.abc import Collection, Mapping

import attrs

from ..checks import brief, real_number, whole_number
from ..errors import HexinferError
from ..json_fields import Fields
from .sampling import SamplingParams

_SUGGESTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# What hexinfer cannot do, with the values that ask for none of it.
_OTHER_CUTS = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_OTHER_SEARCHES = {"num_beams": (1,), "dola_layers": ()}
_OTHER_RULES = {
    "constraints": ([],),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "token_healing": (False,),
    "watermarking_config": (),
}


@attrs.frozen(kw_only=True)
class GenerationRules:
    """The keys that edit the logits however a request samples, under transformers' names."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None


def read_rules(config: Fields, vocab_size: int, end_ids: Collection[int]) -> GenerationRules:
    """Refuses a rule that hexinfer cannot keep."""
    if name := _first_in_use(config, _OTHER_RULES):
        raise HexinferError(f"{_unsupported(config, name)} Remove it from a copy of the model.")

    def tokens(name: str, ids: object) -> tuple[int, ...]:
        listed = ids if isinstance(ids, list | tuple) and ids else [ids]
        return tuple(whole_number(f"{config.source}: {name}", t, 0, vocab_size - 1) for t in listed)

    def known(name: str) -> tuple[int, ...]:
        return tuple(token for token in config.counts(name) if token < vocab_size)

    def forced(name: str) -> int | None:
        return min(tokens(name, config[name])) if config.has(name) else None

    biases = {}
    for pair in _items(config, "sequence_bias"):
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise HexinferError(
                f"{config.source}: sequence_bias must list [token ids, bias], not {brief(pair)}."
            )
        bias = -math.inf
        if pair[1] != bias:
            bias = real_number(f"{config.source}: sequence_bias", pair[1], -1e30, 1e30)
        biases[tokens("sequence_bias", pair[0])] = bias
    # transformers adds these before the penalty, and the sampling op after it.
    if biases and config.raw("repetition_penalty") not in (None, 1):
        raise HexinferError(
            f"{config.source} sets both sequence_bias and repetition_penalty, which hexinfer "
            "cannot combine as transformers does. Remove one from a copy of the model."
        )
    words = (tokens("bad_words_ids", word) for word in _items(config, "bad_words_ids"))
    return GenerationRules(
        suppress_tokens=known("suppress_tokens"),
        begin_suppress_tokens=known("begin_suppress_tokens"),
        bad_words_ids=tuple(word for word in words if len(word) > 1 or word[0] not in end_ids),
        sequence_bias=tuple(biases.items()),
        no_repeat_ngram_size=config.count("no_repeat_ngram_size", 0, low=0),
        min_length=0 if config.has("min_new_tokens") else config.count("min_length", 0, low=0),
        min_new_tokens=config.count("min_new_tokens", 0, low=0),
        forced_bos_token_id=forced("forced_bos_token_id"),
        forced_eos_token_id=forced("forced_eos_token_id"),
    )


def suggested_params(config: Fields) -> SamplingParams:
    """Refuses a way of sampling that hexinfer lacks. A request's own settings replace all of it."""
    cure = "Pass your own SamplingParams or --temperature, or serve with --generation-config vllm."
    samples = config.flag("do_sample", True)
    others: dict[str, tuple[object, ...]] = {**_OTHER_SEARCHES, **(_OTHER_CUTS if samples else {})}
    if config.raw("do_sample") is not True and config.raw("top_k") not in (0, 1):
        others["penalty_alpha"] = (0,)
    if name := _first_in_use(config, others):
        raise HexinferError(f"{_unsupported(config, name)} {cure}")
    suggested = {name: config[name] for name in _SUGGESTED if config.has(name)}
    suggested["stop"] = config.raw("stop_strings")
    if not samples:
        suggested["temperature"] = 0
    try:
        return SamplingParams.from_keywords(suggested)
    except HexinferError as error:
        raise HexinferError(f"{config.source}: {error} {cure}") from None


def _first_in_use(config: Fields, keys: Mapping[str, tuple[object, ...]]) -> str | None:
    return next((key for key, idle in keys.items() if config.raw(key) not in (None, *idle)), None)


def _unsupported(config: Fields, name: str) -> str:
    return f"{config.source} sets {name} to {brief(config[name])}, which hexinfer does not support."


def _items(config: Fields, name: str) -> list[object]:
    items = config.raw(name) or []
    if not isinstance(items, list | tuple):
        raise HexinferError(f"{config.source}: {name} must be a list, not {brief(items)}.")
    return list(items)
