"""A quick check that an adapter's kernels compute what the reference does, on a tiny model."""

import functools
import itertools
from collections.abc import Mapping

import attrs

from .adapters.io.dummy import DummyCheckpoint
from .adapters.io.progress import no_progress
from .adapters.reference import ReferenceAdapter
from .domain import EngineOptions, HexinferError, SamplingParams, UnavailableError, WeightFormat
from .ports import Adapter, Checkpoint
from .wiring import build_engine

# Rounding to 16 or 8 bits moves these log-probabilities by 0.01; a wrong kernel by 0.1 or more.
_TOLERANCE = 0.04
_PROMPT = [(7 * place * place + 3) % 256 for place in range(40)]

_METHODS = {
    WeightFormat.FLOAT: None,
    WeightFormat.W8A8: "w8a8",
    WeightFormat.GROUPED: "w4a8",
    WeightFormat.FP8: "fp8",
}
# Between them they run every op of a dense model.
_MODEL_TYPES = ("llama", "gemma2")


@attrs.frozen
class _TinyModel:
    model_type: str

    def config(self) -> Mapping[str, object]:
        return {
            "model_type": self.model_type,
            "vocab_size": 256,
            "hidden_size": 256,
            "intermediate_size": 384,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "attn_logit_softcapping": None,
            "tie_word_embeddings": False,
            "max_position_embeddings": 64,
        }

    def generation_config(self) -> Mapping[str, object]:
        return {}

    def tokenizer(self) -> None:
        return None

    def checkpoint(self) -> Checkpoint:
        return DummyCheckpoint(seed=0)


def check_kernels(adapter: Adapter) -> list[str]:
    """Runs a dense model's ops in each weight format and linear backend. Raises at a difference.

    Returns why any optional linear backend is not there to check.
    """
    # Backends that differ in their first dtype are each routed to by that dtype.
    dtypes = dict.fromkeys(backend.dtypes[0] for backend in adapter.platform.backends)
    missing: dict[str, str] = {}
    linear_backends, expected = adapter.platform.linear_backends, functools.cache(_reference)
    for backend, dtype, model in itertools.product(
        linear_backends, dtypes, map(_TinyModel, _MODEL_TYPES)
    ):
        for weights in backend.weight_formats:
            quantization = _METHODS[weights]
            try:
                found = _logprobs(adapter, model, dtype, quantization, backend.name)
            except UnavailableError as reason:
                if backend is linear_backends[0]:
                    raise
                missing[backend.name] = str(reason)
                continue
            pairs = zip(found, expected(model, dtype, quantization), strict=True)
            for error in (abs(a - b) for a, b in pairs):
                if not error <= _TOLERANCE:
                    raise HexinferError(
                        f"{quantization or dtype} on the {backend.name} linear backend is "
                        f"{error:.2g} off the reference's log-probabilities"
                    )
    return list(missing.values())


def _reference(model: _TinyModel, dtype: str, quantization: str | None) -> list[float]:
    return _logprobs(ReferenceAdapter(), model, dtype, quantization, "auto")


def _logprobs(
    adapter: Adapter, model: _TinyModel, dtype: str, quantization: str | None, linear: str
) -> list[float]:
    options = EngineOptions(
        device=adapter.platform.name,
        dtype=dtype,
        quantization=quantization,
        linear_backend=linear,
        max_num_seqs=1,
        max_num_batched_tokens=32,
        enforce_eager=True,
    )
    with build_engine(model, options, adapters=[adapter], progress=no_progress) as engine:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        engine.add(engine.prepare({"prompt_token_ids": _PROMPT}, params))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
    if deltas[0].finish_reason == "error":
        raise HexinferError(str(deltas[0].stop_reason))
    steps = zip(_PROMPT, deltas[0].prompt_logprobs or (), strict=True)
    return [step[token].logprob for token, step in steps if step]
