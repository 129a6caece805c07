"""Tensor parallelism: which part of a model each rank holds."""


def kv_heads_of(total: int, size: int, rank: int) -> range:
    """The KV heads that a rank holds. Where ranks outnumber them, neighbours hold copies of one."""
    first = rank * total // size
    return range(first, first + max(1, total // size))
