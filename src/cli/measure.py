"""The measurements behind `hexinfer bench`."""

import random
import statistics
import time
from collections.abc import Callable

import attrs
import torch

from ..adapters.io.progress import terminal_progress
from ..domain import DType, HexinferError, Plan, SamplingParams
from ..domain.units import GIB
from ..llm import LLM
from ..ports import StepShape, Weight
from ..ports.tensors import torch_dtype
from ..wiring import open_runtime
from ..wiring.build import kernel_settings

_DECODE_PROMPT = 8


@attrs.frozen
class Workload:
    prompt_tokens: int
    new_tokens: int
    batch: int
    batch_new_tokens: int = 32


@attrs.frozen
class Rates:
    """Tokens a second, sampling and text included."""

    prefill: float
    decode: float
    batch_decode: float


@attrs.frozen
class Limits:
    """Each a second."""

    read_bytes: float
    multiply_adds: float


def measure_rates(llm: LLM, work: Workload, repeats: int) -> Rates:
    decoded = max(work.new_tokens, work.batch_new_tokens)
    longest = max(work.prompt_tokens + 1, _DECODE_PROMPT + decoded)
    if longest > llm.plan.max_model_len:
        raise HexinferError(
            f"The workload needs a context of {longest}, and there is {llm.plan.max_model_len}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    prompts = random.Random(0)  # every prompt differs, so the prefix cache never helps

    def run(sequences: int, length: int, new_tokens: int) -> float:
        """The rate of the prompt if only one token is asked for, and else of the later tokens."""
        engine, ids = llm.engine, range(llm.plan.model.vocab_size)
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        start, tokens = time.perf_counter(), 0
        for _ in range(sequences):
            engine.add(engine.prepare({"prompt_token_ids": prompts.choices(ids, k=length)}, params))
        if new_tokens > 1:
            while not engine.step():
                pass
            start = time.perf_counter()
        while engine.unfinished:
            tokens += len(engine.step())
        return (tokens if new_tokens > 1 else length) / (time.perf_counter() - start)

    workloads = (
        (1, work.prompt_tokens, 1),
        (1, _DECODE_PROMPT, work.new_tokens),
        (work.batch, _DECODE_PROMPT, work.batch_new_tokens),
    )
    run(*workloads[0])  # touches the buffers and the cache
    medians = []
    with terminal_progress("Timing", len(workloads)) as advance:
        for workload in workloads:
            medians.append(statistics.median(run(*workload) for _ in range(repeats)))
            advance(1)
    return Rates(*medians)


def prefill_multiply_adds(plan: Plan) -> int:
    """Of one token of a prompt."""
    return sum(layer.inputs * layer.outputs for layer in plan.model.linears if not layer.idle)


def limit_dtype(plan: Plan) -> DType:
    """The limit of every quantised format is taken to be int8's."""
    quantized = any(plan.quantization.scheme(layer.name) for layer in plan.model.linears)
    return DType.INT8 if quantized else plan.dtype


def measure_limits(plan: Plan) -> Limits:
    """Times one large product at one row, which only reads memory, and at many, which computes."""
    settings = attrs.evolve(kernel_settings(plan), graph_buckets=(), mixed_buckets=())
    runtime = open_runtime(plan.decisions["adapter"].value, settings)
    device, inputs = runtime.device, 4096
    int8 = limit_dtype(plan) is DType.INT8

    def seconds(outputs: int, rows: int, *, int8: bool) -> tuple[float, int]:
        row = torch.randn(inputs)
        values = (row * 30).to(torch.int8) if int8 else row.to(torch_dtype(plan.dtype))
        scale = torch.ones(outputs) if int8 else None
        weight = runtime.linear.pack([Weight(values=values.expand(outputs, -1), scale=scale)])
        x = device.zeros((rows, inputs), plan.activation_dtype).normal_()
        out = device.zeros((rows, outputs), plan.activation_dtype)
        program = device.compile([runtime.linear.bind(x, weight, out)] * 4)

        def once() -> None:
            program.run(StepShape(rows))
            out[0, 0].item()  # waits for the device

        return _fastest(once) / 4, weight.nbytes

    size = min(GIB, plan.memory.total // 8) // limit_dtype(plan).size
    read_time, read = seconds(size // inputs, 1, int8=int8)
    rows = min(plan.limits.tokens, 8192)
    matmul_time, _ = seconds(inputs, rows, int8=int8)
    return Limits(read / read_time, rows * inputs * inputs / matmul_time)


def _fastest(action: Callable[[], None]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)
