MOST_PRIMITIVES: int

class Session:
    def __init__(self, threads: int, /) -> None: ...
    def pack(self, weights: object, /) -> tuple[object, int]:
        """Takes a 2-D buffer. Returns the product's capsule and its size in bytes."""
    @property
    def cached_primitives(self) -> int: ...
    @property
    def inexact(self) -> bool: ...
