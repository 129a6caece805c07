"""An mmproj file: the vision encoder that goes with a GGUF language model."""

import re
from collections.abc import Mapping, Sequence

from ....domain.checks import brief
from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from .contents import Contents
from .conversion import Config, named
from .header import damaged
from .location import Location
from .projectors import PROJECTORS, Sides
from .tensor_map import Mapped

PATCHES, SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
_LAYER = re.compile(r"v\.blk\.(\d{1,4})\.(.+)")
_AUDIO = ("a.", "mm.a.")
# What is no plain linear layer is read as floats, however it is stored.
_NOT_LINEAR = ("patch_embd", "position_embd")
_OF_THE_WHOLE = ("dtype", "quantization_config", "tie_word_embeddings")


class OtherProjectorError(HexinferError):
    """The file is sound, and of no use to this model."""


class Mmproj:
    def __init__(self, location: Location, text: Fields, metadata: Fields) -> None:
        """`text` is the language model's config, and `metadata` the keys of its architecture."""
        self.location, contents = location, Contents(location)
        self._name, keys = contents.name, contents.section("clip.vision")
        kind = keys.raw("projector_type") or contents.metadata.raw("clip.projector_type")
        if not isinstance(kind, str) or kind not in PROJECTORS:
            raise OtherProjectorError(
                f"{self._name} is no mmproj file of a kind that hexinfer runs: its projector is "
                f"{brief(kind)}, and these are: {', '.join(PROJECTORS)}."
            )
        self._projector = PROJECTORS[kind]
        fits = keys.count("projection_dim") == text.count("hidden_size")
        if not fits or text.text("model_type") not in self._projector.models:
            raise OtherProjectorError(
                f"{self._name} is not for {text.source}. Give its own --mmproj."
            )
        self._sides = Sides(keys, contents.tensors, text, metadata)
        try:
            self._settings = self._projector.settings(self._sides)
            self._inner, self._swapped = self._feed_forward()
        except KeyError as error:
            raise damaged(self._name, f"it has no tensor {error.args[0]}") from None
        self.tensors = self._map()

    def config(self, text: Config, tokens: Sequence[str]) -> Config:
        """The whole model's. `text` says how the tensors of both files are stored."""
        keys, settings = self._sides.keys, self._settings
        vision = {
            "hidden_size": keys.count("embedding_length"),
            "intermediate_size": self._inner,
            "num_hidden_layers": keys.count("block_count"),
            "num_attention_heads": keys.count("attention.head_count"),
            "image_size": keys.count("image_size"),
            "patch_size": keys.count("patch_size"),
            "layer_norm_eps": keys.number("attention.layer_norm_epsilon", 1e-6),
        }
        # With no vocabulary, as with another --tokenizer, the family's usual ids apply.
        ids = {
            key: next((tokens.index(each) for each in texts if each in tokens), None)
            for key, texts in self._projector.tokens.items()
        }
        return {
            **named(*self._projector.models[str(text["model_type"])]),
            **{key: text[key] for key in _OF_THE_WHOLE if key in text},
            **settings.whole,
            **ids,
            "text_config": text | settings.text,
            "vision_config": vision | settings.vision,
        }

    def image_processor(self) -> Fields:
        keys = self._sides.keys
        levels = {key: keys[key] for key in ("image_mean", "image_std") if keys.has(key)}
        return Fields(levels | self._settings.processor, self._name)

    def _feed_forward(self) -> tuple[int, bool]:
        """Its width, and whether its two layers have each other's names, as in the first files."""
        up, down = (self._sides.tensors[f"v.blk.0.ffn_{end}.weight"] for end in ("up", "down"))
        swapped = up.shape[-1] != self._sides.keys.count("embedding_length")
        return (down if swapped else up).shape[0], swapped

    def _map(self) -> dict[str, Mapped]:
        projector, mapped = self._projector, {}
        layer_names = dict(projector.layer_names)
        if self._swapped:
            layer_names |= {"ffn_up": layer_names["ffn_down"], "ffn_down": layer_names["ffn_up"]}
        for name, tensor in self._sides.tensors.items():
            if name.startswith(_AUDIO):
                continue
            if name == SECOND_FRAME:
                ours = name
            elif layer := _LAYER.fullmatch(name):
                ours = f"model.{projector.layers}.{layer[1]}.{self._ours(layer[2], layer_names)}"
            else:
                ours = f"model.{self._ours(name, projector.outer_names)}"
            linear = len(tensor.shape) == 2 and ours.endswith(".weight")
            plain = isinstance(tensor.type.format, DType) or any(map(name.count, _NOT_LINEAR))
            mapped[ours] = Mapped(tensor, plain or not linear, shift=int("soft_emb_norm" in name))
        return mapped

    def _ours(self, name: str, names: Mapping[str, str]) -> str:
        stem, _, last = name.rpartition(".")
        if name not in names and stem not in names:
            raise HexinferError(
                f"{self._name} has the tensor {brief(name)}, so it is a kind of that encoder that "
                "hexinfer does not run. Use another --mmproj."
            )
        return names.get(name) or f"{names[stem]}.{last}"
