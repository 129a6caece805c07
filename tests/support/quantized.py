"""Checkpoints that each format's own library wrote: see scripts/write-quantized-checkpoints."""

import hashlib
from pathlib import Path

import torch

FIXTURES = Path(__file__).parents[1] / "data" / "quantized"
VOCABULARY = 32


def digest(weight):
    """Of the values in their own type, with both zeros alike."""
    data = (weight.detach() + 0.0).contiguous().view(torch.uint8).numpy()
    return f"{str(weight.dtype).removeprefix('torch.')} {hashlib.sha256(data).hexdigest()[:16]}"
