"""Embedding models and rerankers, in packed steps of several sizes."""

import pytest
import torch

from hexinfer import LLM
from support.pooling import TEXTS, TinyPooler, assert_near, embeddings, scores, unit

SMALL = {"device": "cuda", "max_num_batched_tokens": 256}


@pytest.mark.parametrize(
    ("model_type", "pool"), [("bert", lambda rows: rows.mean(0)), ("qwen3", lambda rows: rows[-1])]
)
def test_embeddings_equal_transformers(tmp_path, model_type, pool):
    tiny, texts = TinyPooler(tmp_path, model_type), TEXTS * 5
    expected = unit(pool(tiny.hidden(text)) for text in texts)
    with LLM(tiny.folder, dtype="float32", **SMALL) as llm:
        assert llm.plan.decisions["reference_ops"].value == "none"
        assert_near(embeddings(llm, texts), expected)
    for options in ({"dtype": "float16"}, {"dtype": "bfloat16", "quantization": "w8a8"}):
        with LLM(tiny.folder, **SMALL, **options) as llm:
            assert (embeddings(llm, texts) * expected).sum(1).mean() > 0.99


def test_a_cross_encoders_scores_equal_transformers(tmp_path):
    tiny = TinyPooler(tmp_path, "xlm-roberta", "AutoModelForSequenceClassification")
    query, texts = TEXTS[0], TEXTS[:-1]
    logits = torch.cat([tiny.run(query, text).logits[0] for text in texts])
    with LLM(tiny.folder, dtype="float32", **SMALL) as llm:
        assert_near(scores(llm, query, texts), logits.sigmoid())
