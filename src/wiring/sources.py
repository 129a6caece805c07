"""From a model's name to its files."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping

from ..adapters.io.gguf import GGUFModel, names_gguf
from ..adapters.io.huggingface import HuggingFaceModel
from ..domain import EngineOptions, Fields, HexinferError
from ..domain.checks import brief
from ..ports import Checkpoint, ModelSource, Tokenizer
from .families import installed_conversions
from .images import image_processor

# As Ollama and a browser's address bar name a hub model.
_HUB_PREFIX = re.compile(r"^(https://)?(hf|huggingface)\.co/")


def open_source(model: object, options: EngineOptions) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        mmproj = bool(options.max_images) and (options.mmproj or True)
        model = _named(os.fspath(model), options.revision, options.download_dir, mmproj=mmproj)
    if options.mmproj and not isinstance(model, GGUFModel):
        raise HexinferError("--mmproj is only for a GGUF model. Leave it out.")
    if not isinstance(model, ModelSource):
        raise HexinferError(f"A model is a hub name, a folder or a GGUF file, not {brief(model)}.")
    if options.hf_overrides:
        model = _WithOverrides(model, json.loads(options.hf_overrides))
    if not (name := options.tokenizer):
        return model

    def tokenizer() -> Tokenizer:
        found = _named(name, None, options.download_dir, only_tokenizer=True).tokenizer()
        if found is None:
            raise HexinferError(f"{name} has no tokenizer. Give another --tokenizer.")
        return found

    return _WithTokenizer(model, tokenizer)


def open_checkpoint(source: ModelSource, options: EngineOptions) -> Checkpoint:
    from ..adapters.io.dummy import DummyCheckpoint

    dummy = options.load_format == "dummy"
    return DummyCheckpoint(options.seed or 0) if dummy else source.checkpoint()


def _named(
    name: str,
    revision: str | None,
    cache: str | None,
    *,
    only_tokenizer: bool = False,
    mmproj: str | bool = False,
) -> ModelSource:
    if not os.path.lexists(name.partition(":")[0]):
        name = _HUB_PREFIX.sub("", name)
    if names_gguf(name):
        return GGUFModel(name, revision, cache, installed_conversions(), mmproj=mmproj)
    return HuggingFaceModel(name, revision, cache, only_tokenizer=only_tokenizer)


class _WithOverrides:
    def __init__(self, model: ModelSource, overrides: Mapping[str, object]) -> None:
        self._model, self._overrides = model, overrides
        self.generation_config = model.generation_config
        self.checkpoint, self.tokenizer = model.checkpoint, model.tokenizer
        self.image_processor = functools.partial(image_processor, model)

    def config(self) -> Fields:
        """As in vLLM, a key is replaced whole, unless it is a model's own config, as text's is."""
        given = Fields.of(self._model.config(), "config.json")
        values = {**given, **self._overrides}
        for key, new in self._overrides.items():
            old = given.get(key)
            if key.endswith("_config") and isinstance(old, Mapping) and isinstance(new, Mapping):
                values[key] = {**old, **new}
        return Fields(values, f"{given.source} with hf_overrides")


class _WithTokenizer:
    def __init__(self, model: ModelSource, tokenizer: Callable[[], Tokenizer]) -> None:
        self.config, self.generation_config = model.config, model.generation_config
        self.checkpoint, self.tokenizer = model.checkpoint, tokenizer
        self.image_processor = functools.partial(image_processor, model)
