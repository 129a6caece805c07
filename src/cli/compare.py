"""The `compare` command."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from ..domain.units import MIB
from .options import JsonFlag, ModelArgument, with_engine_options
from .text import decoded

_SHARED = ("threads", "download_dir", "tokenizer")


@with_engine_options
def compare(
    model: ModelArgument,
    *,
    against: Annotated[str, typer.Option(help="The reference. Most engine options skip it.")],
    against_device: Annotated[str, typer.Option(help="Where the reference runs.")] = "auto",
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="A UTF-8 file. By default, the reference's samples."
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="The most tokens to score.")] = 2048,
    as_json: JsonFlag = False,
    options: dict[str, Any],
) -> None:
    """Measure how far a model's predictions are from a reference's, and its size and speed."""
    from .divergence import compare_models

    prose = re.sub(r"\r\n?", "\n", decoded(text.read_bytes(), str(text))) if text else None
    shared = {name: options[name] for name in _SHARED} | {"device": against_device}
    found = compare_models(model, options, against, shared, prose, max_tokens)
    if as_json:
        print(json.dumps({"version": 1, **attrs.asdict(found)}))
        return
    print(f"{model} against {against}, on {found.tokens} tokens\n")
    print(f"{'KL divergence':22}{found.kl:10.3g}   nats a token; at worst {found.worst_kl:.3g}")
    print(f"{'top-1 agreement':22}{found.top1_agreement:10.1%}\n")
    print(f"{'':22}{'model':>10}{'reference':>11}{'ratio':>8}")
    ours, theirs = found.model, found.reference
    for label, digits, own, other in (
        ("perplexity", 3, ours.perplexity, theirs.perplexity),
        ("weights, MiB", 1, ours.weight_bytes / MIB, theirs.weight_bytes / MIB),
        ("prefill, tokens/s", 1, ours.prefill, theirs.prefill),
        ("decode, tokens/s", 1, ours.decode, theirs.decode),
    ):
        print(f"{label:22}{own:10.{digits}f}{other:11.{digits}f}{own / other:8.3f}")
