"""Tells whether two machines have the same weights."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch

from ...domain.dtypes import DType
from ...ports import Checkpoint

_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_PART_BYTES = 4 << 20


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of every byte as stored, since a fine-tune may change only a few rows of one tensor."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor() as workers:
        for name in sorted(checkpoint.names):
            if not name.endswith(_KV_SCALES):
                tensor = checkpoint.read(name, (), DType.FLOAT32)
                digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
                data = tensor.reshape(-1).view(torch.uint8).numpy().data
                parts = (data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES))
                for part in workers.map(hashlib.sha256, parts):
                    digest.update(part.digest())
    return digest.hexdigest()[:32]
