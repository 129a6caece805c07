"""Typed reads from a parsed JSON object, refusing a wrong value by file and key."""

from collections.abc import Collection, Iterator, Mapping

from .checks import brief, one_of, real_number, switch, whole_number
from .errors import HexinferError


class Fields(Mapping[str, object]):
    """A JSON object. A null counts as absent, and a read with no default requires its key."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, Mapping):
            raise HexinferError(f"{source} must be a JSON object, not {brief(values)}.")
        self._values: Mapping[str, object] = values
        self.source = source

    @staticmethod
    def of(values: object, source: str) -> "Fields":
        """Those that know their own source keep it."""
        return values if isinstance(values, Fields) else Fields(values, source)

    def __getitem__(self, key: str) -> object:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def raw(self, key: str) -> object:
        return self._values.get(key)

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def count(self, key: str, default: int | None = None, *, low: int = 1) -> int:
        return whole_number(self._name(key), self._read(key, default), low)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        return real_number(self._name(key), self._read(key, default), 0, above=not zero)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return switch(self._name(key), self._read(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        value = self._read(key, default)
        if not isinstance(value, str):
            raise HexinferError(f"{self._name(key)} must be a string, not {brief(value)}.")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        values = self._read(key, ())
        if not isinstance(values, list | tuple) or not all(isinstance(v, str) for v in values):
            raise HexinferError(f"{self._name(key)} must list strings, not {brief(values)}.")
        return tuple(values)

    def counts(self, key: str) -> tuple[int, ...]:
        """A whole number, or a list of them."""
        values = self._read(key, ())
        listed = values if isinstance(values, list | tuple) else [values]
        return tuple(whole_number(self._name(key), value, 0) for value in listed)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self._read(key, None)
        if not isinstance(values, list | tuple) or len(values) != length:
            raise self.refusal(key, f"must list {length} numbers")
        return tuple(real_number(self._name(key), value, 0, above=True) for value in values)

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        return one_of(self._name(key), self.text(key, default), options)

    def refusal(self, key: str, rule: str) -> HexinferError:
        return HexinferError(f"{self._name(key)} {rule}, and is {brief(self.raw(key))}.")

    def section(self, key: str) -> "Fields":
        return Fields(self._read(key, {}), self._name(key))

    def _name(self, key: str) -> str:
        return f"{self.source}: {key}"

    def _read(self, key: str, default: object) -> object:
        value = self._values.get(key)
        if value is None and default is None:
            raise HexinferError(f"{self.source} has no {key}.")
        return default if value is None else value
