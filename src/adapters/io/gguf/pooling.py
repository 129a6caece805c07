"""The conversions of embedding models and rerankers."""

from ....domain.errors import HexinferError
from ....domain.model.pooling import POOLER_CONFIG
from .conversion import Config, Conversion
from .settings import Settings

_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last"}
_RANK, _CLASSIFIER = 4, "cls.output.weight"


def _pooler(file: Settings) -> Config:
    """No file says whether to normalise."""
    kind = file.count("pooling_type", 0, low=0)
    if kind and kind not in _POOLING_TYPES:
        cause = "the file has no classifier" if kind == _RANK else "that is not known"
        raise HexinferError(f"{file.source}.pooling_type is {kind}, and {cause}. Convert it again.")
    return {POOLER_CONFIG: {"pooling_type": _POOLING_TYPES[kind]}} if kind else {}


def _rows(file: Settings, name: str) -> int:
    """The converter drops a dimension of size 1."""
    shape = file.tensors[name].shape if name in file.tensors else ()
    return shape[0] if len(shape) > 1 else 1


def _bert(file: Settings) -> Config:
    """XLM-RoBERTa too: the converter cuts off its first positions, and its head is BERT's."""
    config: Config = {
        "is_causal": False,
        "layer_norm_eps": file.eps,
        "type_vocab_size": _rows(file, "token_types.weight"),
    }
    if _CLASSIFIER not in file.tensors:
        return config | _pooler(file)
    if "cls.weight" not in file.tensors:
        raise HexinferError(
            f"{file.source} has a classifier but not the pooler before it, which llama.cpp's "
            "converter drops from BERT's rerankers. Use the model's safetensors."
        )
    head = {"architectures": ["BertForSequenceClassification"]}
    return config | head | {"num_labels": _rows(file, _CLASSIFIER)}


def _qwen3(file: Settings) -> Config:
    if _CLASSIFIER not in file.tensors:
        return _pooler(file)
    labels = {str(at): label for at, label in enumerate(file.texts("classifier.output_labels"))}
    return {"architectures": ["Qwen3ForSequenceClassification"], "id2label": labels}


POOLING = {
    "bert": Conversion(
        "bert",
        "BertModel",
        _bert,
        {
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
        permuted=False,
        layers="model.encoder.layer",
        outer_names={
            "token_embd": "model.embeddings.word_embeddings",
            "token_types": "model.embeddings.token_type_embeddings",
            "position_embd": "model.embeddings.position_embeddings",
            "token_embd_norm": "model.embeddings.LayerNorm",
            "cls": "model.pooler.dense",
            "cls.output": "model.classifier",
        },
    ),
    "qwen3": Conversion(
        "qwen3",
        "Qwen3ForCausalLM",
        _qwen3,
        permuted=False,
        outer_names={"cls.output": "model.score"},
    ),
}
