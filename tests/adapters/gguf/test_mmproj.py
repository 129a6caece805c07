"""llama.cpp's conversions of models that take images, against transformers' answers."""

import json
import shutil

import gguf
import pytest

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.wiring import plan_model
from support.gguf_files import BYTE_TOKENS, FIXTURES, Type, read_gguf, write_gguf
from support.vision import SCORED, SPECIAL, fixture_prompt, scores

FOLDER = FIXTURES.parent / "mmproj"
EXPECTED = json.loads((FOLDER / "logprobs.json").read_text())
SMALL = {"max_model_len": 200, "max_num_seqs": 1, "dtype": "float32", "threads": 1, "device": "cpu"}
# No file has these.
PROCESSING = {
    "gemma4": {"max_soft_tokens": 70},
    "gemma4-small": {"max_soft_tokens": 70},
    "qwen3_5": {"min_pixels": 256, "max_pixels": 2560},
}
TOKENS = BYTE_TOKENS | {
    "tokenizer.ggml.tokens": [*BYTE_TOKENS["tokenizer.ggml.tokens"][:258], *SPECIAL, "ab", "ba"],
    "tokenizer.ggml.token_type": [*[1] * 256, *[3] * 14, 1, 1],
}


def with_tokenizer(name, folder):
    metadata, tensors = read_gguf(FOLDER / f"{name}-BF16.gguf")
    return write_gguf(folder / f"{name}-Q4_K_M.gguf", metadata | TOKENS, tensors)


def error(name, model, **options):
    with LLM(model, mm_processor_kwargs=PROCESSING.get(name), **SMALL, **options) as llm:
        (output,) = llm.generate(fixture_prompt(name), SCORED)
    assert len(output.prompt_token_ids) == EXPECTED[name]["prompt_tokens"]
    expected = list(EXPECTED[name]["logprobs"].items())[:8]
    return max(abs(scores(output)[0][int(token)] - each) for token, each in expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_and_its_mmproj_file_see_as_transformers_does(name, tmp_path):
    mmproj = FOLDER / f"mmproj-{name}-BF16.gguf"
    assert error(name, with_tokenizer(name, tmp_path), mmproj=mmproj) < 1e-3


def test_a_quantised_file_with_the_first_converters_names_runs(tmp_path):
    metadata, tensors = read_gguf(FOLDER / "mmproj-idefics3-BF16.gguf")
    changed = {}
    for name, tensor in tensors.items():
        if "attn" in name and name.endswith(".weight"):
            tensor = (gguf.quantize(gguf.dequantize(*tensor), Type.Q8_0), Type.Q8_0)
        changed[name.replace(*("_up", "_down")[:: 1 if "_up" in name else -1])] = tensor
    write_gguf(tmp_path / "mmproj-Q8_0.gguf", metadata, changed)
    assert 1e-4 < error("idefics3", with_tokenizer("idefics3", tmp_path)) < 0.05


def test_only_a_file_that_is_the_models_own_is_found_beside_it(tmp_path):
    def sees(model, **options):
        return plan_model(model, EngineOptions(**options)).model.vision is not None

    model = with_tokenizer("gemma3", tmp_path)
    shutil.copy(FOLDER / "mmproj-idefics3-BF16.gguf", tmp_path / "mmproj-model-f16.gguf")
    other = shutil.copy(FOLDER / "mmproj-gemma3-BF16.gguf", tmp_path / "mmproj-tuned-F16.gguf")
    assert not sees(model) and sees(f"{tmp_path}:Q4_K_M")
    shutil.move(other, tmp_path / "mmproj-gemma3-F16.gguf")
    assert sees(model) and not sees(model, language_model_only=True)
    for wrong, message in (("mmproj-model-f16.gguf", "is not for"), (model, "is no mmproj file")):
        with pytest.raises(HexinferError, match=message):
            sees(model, mmproj=tmp_path / wrong)
