"""Asking for a LoRA adapter."""

from pathlib import PurePath

import attrs

from ..checks import brief
from ..errors import RequestError


@attrs.frozen
class LoRARequest:
    """An adapter is known by what its files hold, so a name or an id may be used again."""

    lora_name: str
    """What errors call it."""
    lora_int_id: int = 1
    """Taken for vLLM's users, and not used."""
    lora_path: str | PurePath = ""
    """The folder that PEFT saved, or its name on the hub."""
    base_model_name: str | None = None
    """A server shows it as the adapter's `parent`."""

    def __attrs_post_init__(self) -> None:
        path = self.lora_path
        if not (isinstance(self.lora_name, str) and self.lora_name.strip()):
            raise RequestError(f"lora_name must be a name, not {brief(self.lora_name)}.")
        if not (isinstance(path, PurePath) or (isinstance(path, str) and path.strip())):
            raise RequestError(
                f"lora_path must be a folder or a hub name, not {brief(path)}. "
                "Write LoRARequest(name, 1, path)."
            )
