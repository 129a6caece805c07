"""llama.cpp's conversions of embedding models and rerankers give transformers' results."""

import json

import gguf
import pytest

from hexinfer import LLM, HexinferError
from support.gguf_files import FIXTURES, Type, decoded, read_gguf, write_gguf
from support.pooling import SMALL, assert_near, embeddings, scores

FOLDER = FIXTURES / "pooling"
EXPECTED = json.loads((FOLDER / "results.json").read_text())
TEXTS = EXPECTED["texts"]


def results(path, **options):
    with LLM(path, dtype="float32", **SMALL | options) as llm:
        return scores(llm, TEXTS[0], TEXTS) if "reranker" in path.name else embeddings(llm, TEXTS)


@pytest.mark.parametrize("name", EXPECTED["results"])
def test_each_family_gives_transformers_results_from_text(name, caplog):
    assert_near(results(FOLDER / f"{name}.gguf"), EXPECTED["results"][name])
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("name", ["xlm-roberta-reranker", "qwen3-reranker"])
def test_quantised_tables_and_classifiers_equal_their_floats(tmp_path, name):
    metadata, tensors = read_gguf(FOLDER / f"{name}.gguf")
    for key, floats in decoded(tensors).items():
        if floats.ndim > 1 and floats.shape[-1] % 32 == 0:
            tensors[key] = gguf.quantize(floats, Type.Q8_0), Type.Q8_0
    floats = results(write_gguf(tmp_path / "floats-reranker.gguf", metadata, decoded(tensors)))
    path = write_gguf(tmp_path / "reranker.gguf", metadata, tensors)
    assert_near(results(path, device="reference"), floats)


def test_a_reranker_whose_pooler_the_converter_dropped_is_refused(tmp_path):
    metadata, tensors = read_gguf(FOLDER / "xlm-roberta-reranker.gguf")
    del tensors["cls.weight"], tensors["cls.bias"]
    with pytest.raises(HexinferError, match=r"not the pooler.*safetensors"):
        LLM(write_gguf(tmp_path / "m.gguf", metadata, tensors), **SMALL)
