"""Vision encoders between steps that replay graphs."""

import pytest

from hexinfer import LLM
from support.vision import MODELS, SCORED, VisionModel, check_against_transformers, picture


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"qwen3_5_moe"}))
def test_a_family_sees_as_transformers_does(name, tmp_path):
    plan = check_against_transformers(name, tmp_path, device="cuda")
    assert plan.graphs and plan.decisions["reference_ops"].value == "none"


@pytest.mark.parametrize("quantization", [None, "w8a8"])
def test_narrower_formats_err_less_than_another_image_would(tmp_path, quantization):
    model = VisionModel("idefics3", tmp_path)
    prompt, other = (model.prompt([picture(50, 31, seed)], "") for seed in range(2))
    options = {"dtype": "bfloat16", "quantization": quantization, "max_model_len": 256}
    with LLM(tmp_path, device="cuda", max_num_seqs=4, **options) as llm:
        (output,) = llm.generate(prompt, SCORED)
    assert model.error(prompt, output) < 0.5 * model.error(other, output)
