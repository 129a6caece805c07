"""From a `LoRARequest` to its adapter's weights on the host. Any thread may ask."""

import logging
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import attrs

from ...domain.checks import brief
from ...domain.errors import HexinferError, RequestError
from ...domain.model.peft import PeftConfig
from ...domain.planning.plan import Plan
from ...domain.requests.isolation import with_lora
from ...domain.requests.lora import LoRARequest
from ...models.lora.adapter import Lora, read_lora
from ...ports.lora import LoraSource
from .reader import Request

_log = logging.getLogger("hexinfer")


@attrs.frozen
class LoraFiles:
    open: Callable[[str], LoraSource]
    model: str
    """The name that the user gave the base, if any."""


class LoraLibrary:
    """It keeps the latest `max_cpu_loras`, and any that a request still holds."""

    def __init__(self, plan: Plan, files: LoraFiles, renames: Sequence[tuple[str, str]]) -> None:
        self._plan, self._files, self._renames = plan, files, renames
        self._loaded = weakref.WeakValueDictionary[Hashable, Lora]()
        self._latest = deque[Lora](maxlen=plan.options.max_cpu_loras or plan.options.max_loras)
        self._lock = threading.Lock()

    def adapted(self, request: Request, wanted: LoRARequest | Lora | None) -> Request:
        if wanted is None:
            return request
        lora = wanted if isinstance(wanted, Lora) else self.load(wanted)
        if lora.plan is not self._plan:
            raise RequestError("An adapter must come from this engine's load_lora.")
        keys = with_lora(request.cache_keys, lora.digest)
        return attrs.evolve(request, lora=lora, cache_keys=keys)

    def load(self, wanted: LoRARequest) -> Lora:
        if not isinstance(wanted, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {brief(wanted)}.")
        if not self._plan.options.enable_lora:
            raise RequestError("This engine takes no LoRA adapters. Run with --enable-lora.")
        try:
            source = self._files.open(os.fspath(wanted.lora_path))
            version = source.version()
            # Not under the lock, so that no request waits for another's download.
            lora = self._loaded.get(version) or self._read(source, wanted.lora_name)
        except (HexinferError, OSError) as error:
            raise RequestError(f"The adapter {wanted.lora_name} cannot run. {error}") from None
        with self._lock:
            self._loaded[version] = lora
            if lora in self._latest:
                self._latest.remove(lora)
            self._latest.append(lora)
        return lora

    def _read(self, source: LoraSource, name: str) -> Lora:
        config = PeftConfig(source.config())
        lora = read_lora(config, source.checkpoint(), self._plan, self._renames)
        ours, theirs = _words(self._files.model), _words(config.base)
        if ours and theirs and not (ours <= theirs or theirs <= ours):
            _log.warning(
                "The adapter %s was trained on %r. It fits this model's shapes: check that it is "
                "the same model.",
                *(name, config.base),
            )
        return lora


def _words(model: str) -> set[str]:
    """Of a hub name, less its owner. A copy's has more, such as AWQ. A path says nothing."""
    hub = re.fullmatch(r"\w[\w.-]*/([\w.-]+)(:\w+)?", model)
    return set(hub[1].lower().split("-")) if hub and not Path(model).exists() else set()
