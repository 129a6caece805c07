"""The port for a LoRA adapter's files."""

from collections.abc import Hashable
from typing import Protocol

from ..domain.json_fields import Fields
from .files import Checkpoint


class LoraSource(Protocol):
    def config(self) -> Fields:
        """PEFT's `adapter_config.json`. It fetches no weights."""

    def checkpoint(self) -> Checkpoint: ...

    def version(self) -> Hashable:
        """Quick, and equal only for the same files with the same contents."""
