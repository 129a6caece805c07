"""The keys of the table of ops."""

from typing import Generic, TypeVar

T = TypeVar("T")


class OpName(str, Generic[T]):
    """An op's name, which tells a type checker the Protocol that `runtime[name]` has."""
