"""The model source port, for a GGUF file."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.model.nearest import nearest_family
from ....ports import Checkpoint, Tokenizer
from .architectures import CONVERSIONS
from .contents import Contents
from .conversion import Conversion
from .location import locate
from .mmproj import Mmproj, OtherProjectorError
from .settings import Settings
from .tensor_map import Mapped, map_tensors, storage_config
from .vocabulary import Vocabulary

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GGUFModel:
    """It reads as the transformers checkpoint that the file was converted from."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        cache: str | None = None,
        installed: Mapping[str, Callable[[], Conversion]] | None = None,
        *,
        mmproj: str | bool = False,
    ) -> None:
        """`installed` has other people's conversions, by architecture.

        `mmproj` names the vision encoder's file. With True, it is any beside the model that fits.
        """
        self._mmproj_name, self._cache = mmproj, cache
        self._location, self._installed = locate(model, revision, cache), installed or {}
        self._contents = Contents(self._location)

    def config(self) -> Fields:
        config, tensors = self._converted
        if (mmproj := self._mmproj) is None:
            return config
        # The dtype is the language model's alone.
        stored = storage_config(tensors | mmproj.tensors) | {"dtype": config["dtype"]}
        return Fields(mmproj.config({**config, **stored}, self._vocabulary.tokens), config.source)

    def image_processor(self) -> Fields | None:
        return self._mmproj.image_processor() if self._mmproj else None

    def generation_config(self) -> Fields:
        sampling, vocabulary = self._contents.section("general.sampling"), self._vocabulary
        config = {ours: sampling[key] for key, ours in _SAMPLING.items() if sampling.has(key)}
        config["eos_token_id"] = vocabulary.end_ids()
        config["suppress_tokens"] = vocabulary.keys.raw("suppress_tokens")
        return Fields(config, self._contents.name)

    def tokenizer(self) -> Tokenizer | None:
        from .tokenizer import read_tokenizer

        return read_tokenizer(self._contents, self._vocabulary)

    def checkpoint(self) -> Checkpoint:
        from .checkpoint import GGUFCheckpoint
        from .joined_checkpoint import JoinedCheckpoint

        text = GGUFCheckpoint(self._location.fetch(), self._converted[1])
        return JoinedCheckpoint(text, self._mmproj) if self._mmproj else text

    @functools.cached_property
    def _mmproj(self) -> Mmproj | None:
        name, contents, config = self._mmproj_name, self._contents, self._converted[0]
        keys = contents.section(contents.metadata.text("general.architecture"))
        if isinstance(name, str):
            return Mmproj(locate(name, None, self._cache), config, keys)
        for location in self._location.projectors() if name else ():
            with contextlib.suppress(OtherProjectorError):
                return Mmproj(location, config, keys)
        return None

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._contents.section("tokenizer.ggml"))

    @functools.cached_property
    def _converted(self) -> tuple[Fields, dict[str, Mapped]]:
        contents = self._contents
        if (kind := contents.metadata.text("general.type", "model")) != "model":
            raise HexinferError(
                f"{contents.name} holds no language model: its type is {brief(kind)}. "
                "Give the model's own file."
            )
        name = contents.metadata.text("general.architecture")
        if name not in CONVERSIONS and name not in self._installed:
            supported = sorted([*CONVERSIONS, *self._installed])
            raise HexinferError(
                f"{contents.name}: the architecture {brief(name)} is not supported. "
                f"These are: {', '.join(supported)}. "
                + nearest_family(name, contents.section(name), supported)
            )
        if not contents.tensors:
            raise HexinferError(
                f"{contents.name} has no weights. Give the model's own file; this one can only be "
                "a --tokenizer."
            )
        conversion, file = (
            CONVERSIONS.get(name) or self._installed[name](),
            Settings(contents, name),
        )
        tensors = map_tensors(file, conversion)
        return Fields(conversion.config(file) | storage_config(tensors), contents.name), tensors
