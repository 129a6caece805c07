"""Whether a checkpoint runs as a pooling model, and for which task."""

import json

from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ...domain.model.pooling import POOLER_CONFIG, Task
from ...domain.planning.options import EngineOptions
from .architecture import PoolingArchitecture
from .bert import bert
from .qwen import YES_AND_NO, LoadTokenizer, has_classifier, qwen3

ENCODERS = ("bert", "xlm-roberta")
POOLING_TYPES = (*ENCODERS, "qwen3")
_CLASSIFIES = "ForSequenceClassification"
_EMBEDS = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")


def read_pooling_architecture(
    config: Fields, options: EngineOptions, tokenizer: LoadTokenizer
) -> PoolingArchitecture | None:
    """None for a model that is to generate text."""
    model_type, names = config.text("model_type", ""), config.texts("architectures")
    asked = options.runner == "pooling" or options.convert != "auto" or options.pooler_config
    if options.runner == "generate" and (asked or model_type in ENCODERS):
        raise HexinferError(
            f"With --runner generate there is no --convert or --pooler-config, and no "
            f"{' or '.join(ENCODERS)} model: those only embed or score text. Leave it out."
        )
    if model_type not in POOLING_TYPES and asked:
        raise HexinferError(
            f"The model_type {model_type} can only generate text. These embed or score it: "
            f"{', '.join(POOLING_TYPES)}."
        )
    generates = all(name.endswith("ForCausalLM") for name in names) and model_type not in ENCODERS
    declared = config.has(POOLER_CONFIG) or config.has("classifier_from_token") or not generates
    if model_type not in POOLING_TYPES or options.runner == "generate" or not (asked or declared):
        return None
    own, given = config.section(POOLER_CONFIG), json.loads(options.pooler_config or "{}")
    settings, task = Fields({**own, **given}, POOLER_CONFIG), _task(config, options)
    if model_type in ENCODERS:
        return bert(config, task, settings)
    return qwen3(config, task, settings, tokenizer)


def _task(config: Fields, options: EngineOptions) -> Task:
    names, encoder = config.texts("architectures"), config.raw("model_type") in ENCODERS
    classifier = any(name.endswith(_CLASSIFIES) for name in names)
    if options.convert == "embed":
        return Task.EMBED
    if not (classifier or all(name.endswith(_EMBEDS) for name in names)):
        raise HexinferError(
            f"{config.source}: the head of {', '.join(names)} is not supported. Use an embedding "
            "model or a reranker, or run with --convert embed to leave the head out."
        )
    if classifier and (encoder or has_classifier(config)):
        labels = config.section("id2label")
        count = len(labels) or config.count("num_labels", 2)
        if count != 1 and (encoder or dict(labels) != YES_AND_NO):
            raise HexinferError(
                f"{config.source} has a classifier of {count} labels, and a reranker has one. "
                "Use a reranker, or run with --convert embed to leave the classifier out."
            )
    if encoder and not classifier and options.convert == "classify":
        raise HexinferError(
            f"{config.source} has no classifier. Run without --convert: the model then embeds "
            "text, and scores a pair by its cosine."
        )
    scores = classifier or config.has("classifier_from_token") or options.convert == "classify"
    return Task.CLASSIFY if scores else Task.EMBED
