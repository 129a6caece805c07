"""From a LoRA adapter's name to its files."""

import functools
from collections.abc import Sequence

from ..adapters.io.huggingface.peft import PeftFiles
from ..domain import Plan
from ..domain.requests.lora import LoRARequest
from ..engine.requests.lora_library import LoraFiles, LoraLibrary
from ..models import Architecture


def open_loras(
    model: object, architecture: Architecture, plan: Plan, check: Sequence[LoRARequest]
) -> LoraLibrary:
    open_files = functools.partial(PeftFiles, cache=plan.options.download_dir)
    files = LoraFiles(open_files, model if isinstance(model, str) else "")
    library = LoraLibrary(plan, files, architecture.graph.renames)
    for each in check:
        library.load(each)
    return library
