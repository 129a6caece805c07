"""A quick check that an adapter's kernels compute what the reference does, on a tiny model."""

import itertools
from collections.abc import Mapping

from .adapters.io.dummy import DummyCheckpoint
from .adapters.io.progress import no_progress
from .adapters.reference import ReferenceAdapter
from .domain import EngineOptions, HexinferError, SamplingParams, UnavailableError
from .ports import Adapter, Checkpoint
from .wiring import build_engine

# Rounding to 16 or 8 bits moves these log-probabilities by 0.01; a wrong kernel by 0.1 or more.
_TOLERANCE = 0.04
_PROMPT = [(7 * place * place + 3) % 256 for place in range(40)]


class _TinyModel:
    def config(self) -> Mapping[str, object]:
        return {
            "model_type": "llama",
            "vocab_size": 256,
            "hidden_size": 256,
            "intermediate_size": 384,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 64,
        }

    def generation_config(self) -> Mapping[str, object]:
        return {}

    def tokenizer(self) -> None:
        return None

    def checkpoint(self) -> Checkpoint:
        return DummyCheckpoint(seed=0)


def check_kernels(adapter: Adapter) -> list[str]:
    """Runs every op, in float and int8 and on each linear backend. Raises at a difference.

    Returns why any optional linear backend is not there to check.
    """
    # Backends that differ in their first dtype are each routed to by that dtype.
    dtypes = dict.fromkeys(backend.dtypes[0] for backend in adapter.platform.backends)
    first, *optional = (backend.name for backend in adapter.platform.linear_backends)
    missing: dict[str, str] = {}
    for dtype, quantization in itertools.product(dtypes, (None, "w8a8")):
        expected = _logprobs(ReferenceAdapter(), dtype, quantization, "auto")
        for backend in (first, *optional):
            try:
                found = _logprobs(adapter, dtype, quantization, backend)
            except UnavailableError as reason:
                if backend == first:
                    raise
                missing[backend] = str(reason)
                continue
            for error in (abs(a - b) for a, b in zip(found, expected, strict=True)):
                if not error <= _TOLERANCE:
                    raise HexinferError(
                        f"{quantization or dtype} on the {backend} linear backend is {error:.2g} "
                        "off the reference's log-probabilities"
                    )
    return list(missing.values())


def _logprobs(adapter: Adapter, dtype: str, quantization: str | None, linear: str) -> list[float]:
    options = EngineOptions(
        device=adapter.platform.name,
        dtype=dtype,
        quantization=quantization,
        linear_backend=linear,
        max_num_seqs=1,
        max_num_batched_tokens=32,
        enforce_eager=True,
    )
    with build_engine(_TinyModel(), options, adapters=[adapter], progress=no_progress) as engine:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        engine.add(engine.prepare({"prompt_token_ids": _PROMPT}, params))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
    if deltas[0].finish_reason == "error":
        raise HexinferError(str(deltas[0].stop_reason))
    steps = zip(_PROMPT, deltas[0].prompt_logprobs or (), strict=True)
    return [step[token].logprob for token, step in steps if step]
