"""The `bench` command."""

import json
from typing import Annotated, Any

import attrs
import typer

from ..domain.planning.decode_speed import decode_bytes
from ..llm import LLM
from .options import JsonFlag, ModelArgument, with_engine_options


@with_engine_options
def bench(
    model: ModelArgument,
    *,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prefill's length.")] = 512,
    new_tokens: Annotated[int, typer.Option(min=2, help="Tokens to decode.")] = 128,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in the batched decode.")] = 16,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: JsonFlag = False,
    options: dict[str, Any],
) -> None:
    """Time prefill, decode and batched decode, beside this machine's limits."""
    from . import measure

    with LLM(model, **options) as llm:
        plan = llm.plan
        work = measure.Workload(prompt_tokens, new_tokens, batch)
        rates = measure.measure_rates(llm, work, repeats)
    limits = measure.measure_limits(plan)
    prefill_limit = limits.multiply_adds / measure.prefill_multiply_adds(plan)
    decode_limit = limits.read_bytes / decode_bytes(plan)
    if as_json:
        bounds = attrs.asdict(limits) | {"prefill": prefill_limit, "decode": decode_limit}
        print(json.dumps({"version": 1, **attrs.asdict(rates), "limits": bounds}))
        return
    weights = plan.quantization.name.replace("none", plan.dtype)
    threads = f", {plan.threads} threads" if plan.platform.host_memory else ""
    size = plan.options.world_size
    ranks = f", for each of {size} ranks" if size > 1 else ""
    kernels = plan.device.isa or plan.platform.name
    print(f"{model}, {weights}, on {plan.device.name} ({kernels}{threads}){ranks}\n")
    rows = (
        (f"prefill, {prompt_tokens} tokens", rates.prefill, prefill_limit, "the product rate"),
        ("decode, 1 sequence", rates.decode, decode_limit, "the memory rate"),
    )
    for label, rate, limit, bound in rows:
        print(f"{label:24}{rate:10.1f} tokens/s   {rate / limit:.0%} of {limit:.0f}, {bound}")
    print(f"{f'decode, {batch} sequences':24}{rates.batch_decode:10.1f} tokens/s")
    print(
        f"\nMemory reads {limits.read_bytes / 1e9:.1f} GB/s. One large {measure.limit_dtype(plan)} "
        f"product does {limits.multiply_adds / 1e9:.0f} G multiply-adds/s."
    )
