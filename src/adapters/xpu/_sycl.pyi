from collections.abc import Mapping, Sequence
from typing import ClassVar

class Type:
    __members__: ClassVar[Mapping[str, Type]]

class Tensor:
    def __init__(
        self, address: int, extent: int, type: Type, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...

class Norm:
    def __init__(self, weight: Tensor, eps: float, /) -> None: ...

class Heads:
    def __init__(self, count: int, kv_count: int, size: int, /) -> None: ...
    def scratch_floats(self, sequences: int, processors: int, /) -> int: ...

class Layer:
    def __init__(
        self,
        heads: Heads,
        keys: Tensor,
        values: Tensor,
        key_scale: float,
        value_scale: float,
        batch: Mapping[str, Tensor],
        /,
    ) -> None: ...

class Store:
    def __init__(
        self, layer: Layer, qkv: Tensor, rope: Tensor, query: Norm | None, key: Norm | None, /
    ) -> None: ...
    def run(self, queue: int, tokens: int, /) -> None: ...

class Attend:
    def __init__(
        self,
        layer: Layer,
        queries: Tensor,
        out: Tensor,
        scratch: Tensor,
        scale: float,
        window: int | None,
        processors: int,
        /,
    ) -> None: ...
    def run(self, queue: int, tokens: int, sequences: int, /) -> None: ...
