"""An engine with every port injected: no files, no plugin discovery and no terminal."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from hexinfer import EngineOptions, SamplingParams
from hexinfer.domain import DeviceFacts, DType, Platform
from hexinfer.models import Llama, LlamaVariant
from hexinfer.ports import Checkpoint, Kernels, KernelSettings
from hexinfer.wiring import build_engine

WORDS = 16


class CountingWeights:
    """The layers add nothing, and the head maps each token to the next."""

    names: Collection[str] = ()

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> torch.Tensor:
        if name == "model.embed_tokens.weight":
            return torch.eye(WORDS)
        if name == "lm_head.weight":
            return torch.eye(WORDS).roll(1, 0)
        return torch.ones(shape) if "norm" in name else torch.zeros(shape)


class CountingModel:
    def config(self) -> Mapping[str, object]:
        return {
            "architectures": ["CounterForCausalLM"],
            "vocab_size": WORDS,
            "hidden_size": WORDS,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 64,
        }

    def generation_config(self) -> Mapping[str, object]:
        return {}

    def tokenizer(self) -> None:
        return None

    def checkpoint(self) -> Checkpoint:
        return CountingWeights()


class SmallBoard:
    """It implements no op, so each one is the reference's."""

    ports_version = 1
    platform = Platform(name="board", host_memory=True, max_num_seqs=4)

    def probe(self) -> DeviceFacts:
        return DeviceFacts(name="A board with 64 MiB", total_memory=64 << 20)

    def open(self, settings: KernelSettings) -> Kernels:
        return Kernels()


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    print(f"{label} {total} parameters")
    yield lambda amount: None


with build_engine(
    CountingModel(),
    EngineOptions(kv_cache_dtype="fp8"),
    adapters=[SmallBoard()],
    architectures={"CounterForCausalLM": lambda config: Llama(config, LlamaVariant(qk_norm=True))},
    progress=progress,
) as engine:
    print(f"{engine.plan.device.name} holds {engine.plan.kv_tokens} tokens")
    params = SamplingParams(temperature=0, max_tokens=4)
    answers: dict[str, list[int]] = {}
    for name, prompt in {"low": [1, 2], "high": [13]}.items():
        answers[engine.add(engine.prepare({"prompt_token_ids": prompt}, params), name)] = []
    while engine.unfinished:
        for delta in engine.step():
            answers[delta.request_id] += delta.token_ids

print(answers)
assert answers == {"low": [3, 4, 5, 6], "high": [14, 15, 0, 1]}
