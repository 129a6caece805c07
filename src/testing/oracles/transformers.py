"""Tiny models with random weights, built and run by transformers."""

import dataclasses
import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...domain import DType
from ...ports import Checkpoint

VOCABULARY, WINDOW = 320, 21

Json = Mapping[str, object]

_SHAPE: Json = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "sliding_window": WINDOW,
    "pad_token_id": 0,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
_WIDEST = 1024
# Large enough that a wrong mask, rotation or scale changes the logits.
_SPREAD = 0.15


def config_fields(model_type: str) -> dict[str, str]:
    """Each field of transformers' config class, with its annotation."""
    from transformers import CONFIG_MAPPING

    return {each.name: str(each.type) for each in dataclasses.fields(CONFIG_MAPPING[model_type])}


def tiny_config(model_type: str, settings: Json) -> dict[str, object]:
    """As transformers writes it. A multimodal model's `text_config` must name its own type."""
    from transformers import AutoConfig

    shape = {key: value for key, value in _SHAPE.items() if key in config_fields(model_type)}
    given = {**shape, **settings}
    if isinstance(text := given.get("text_config"), dict):
        inner = {key: value for key, value in text.items() if key != "model_type"}
        given["text_config"] = tiny_config(text["model_type"], inner)
    written = AutoConfig.for_model(model_type, **given).to_json_string(use_diff=False)
    return {key: value for key, value in json.loads(written).items() if not key.startswith("_")}


class TinyModel:
    """It is the oracle, and a `ModelSource` of the same config and weights.

    Every parameter is random, since norms, biases and scales start neutral, which hides mistakes.
    """

    def __init__(self, config: Json, folder: Path) -> None:
        """`folder` takes the config, so that transformers reads it as it would a download."""
        import transformers

        self._config = config
        (folder / "config.json").write_text(json.dumps(config))
        read = transformers.AutoConfig.from_pretrained(folder)
        causal = type(read) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = (
            transformers.AutoModelForCausalLM
            if causal
            else transformers.AutoModelForImageTextToText
        )
        sizes = read.get_text_config().to_dict().items()
        # A key that is left out takes a real model's size.
        if any(key.endswith("_size") and (size or 0) > _WIDEST for key, size in sizes):
            raise ValueError("This config is not tiny.")
        self._model = auto.from_config(
            read, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self._tensors: dict[str, Tensor] = self._model.state_dict()
        for name, tensor in self._tensors.items():
            random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            tensor.normal_(1 if "norm" in name else 0, _SPREAD, generator=random)

    def logprobs(self, tokens: Sequence[int]) -> Tensor:
        """After each token: [tokens, vocabulary]."""
        with torch.no_grad():
            output = self._model(
                input_ids=torch.tensor([tokens]), use_cache=False, return_dict=True
            )
        logits: Tensor = output.logits[0]
        return logits.log_softmax(-1)

    def save(self, folder: Path) -> Path:
        self._model.save_pretrained(folder)
        return folder

    def config(self) -> Json:
        return self._config

    def generation_config(self) -> Json:
        return {}

    def tokenizer(self) -> None:
        return None

    def checkpoint(self) -> Checkpoint:
        return self

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self._tensors[name]
