"""Each family's images against transformers', from the pixels to the log-probabilities."""

import functools

import pytest
import torch
from PIL import Image, ImageDraw

from hexinfer import LLM, SamplingParams
from hexinfer.domain import Fields
from hexinfer.models.registry import read_architecture
from support.vision import MODELS, SMOLVLM, check_against_transformers

SMALL = {"max_model_len": 400, "max_num_seqs": 4, "dtype": "float32"}


@pytest.mark.parametrize("name", MODELS)
def test_a_family_sees_as_transformers_does(name, tmp_path, caplog):
    check_against_transformers(name, tmp_path, device="cpu", threads=1)
    assert not [record for record in caplog.records if record.name == "hexinfer"]


@pytest.mark.parametrize(
    ("name", "processing"),
    [
        ("idefics3", {"size": {"longest_edge": 64}}),
        ("idefics3", {"size": {"longest_edge": 41}}),
        ("idefics3", {"size": {"longest_edge": 16}}),
        ("idefics3", {"do_image_splitting": False}),
        ("gemma4", {}),
        ("qwen3_5", {}),
    ],
)
def test_an_image_of_any_shape_is_cut_up_as_in_transformers(name, processing):
    import transformers

    from hexinfer.testing.oracles.transformers import tiny_config

    model_type, settings, kind, usual = MODELS[name]
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(**usual | processing)
    model = read_architecture(Fields(tiny_config(model_type, settings), "config.json"), {}, {})
    model.add_vision(Fields(theirs.to_dict(), "preprocessor_config.json"), {})
    for size in [(1, 1), (3, 2), (97, 49), (49, 97), (33, 64), (100, 3), (2, 75), (203, 202)]:
        cut = theirs([Image.new("RGB", size)], return_tensors="pt")
        grids = model.vision.grids(size)
        if name == "idefics3":
            assert len(grids) == cut["pixel_values"].shape[1], size
        elif name == "gemma4":
            ends = (cut["image_position_ids"][0].max(0).values + 1) // 3
            assert grids == [tuple(ends.tolist()[::-1])], size
        else:
            assert grids == [tuple((cut["image_grid_thw"][0, 1:] // 2).tolist())], size


def drawing(width, height, shape, colour):
    image = Image.new("RGB", (width, height), "white")
    box = (width // 4, height // 4, 3 * width // 4, 3 * height // 4)
    getattr(ImageDraw.Draw(image), shape)(box, fill=colour)
    return image


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_tokens():
    """At half of the usual edge, for speed. benchmarks/images.py checks several at full size."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    size = {"longest_edge": 1024}
    processor = AutoProcessor.from_pretrained(SMOLVLM, size=size)
    theirs = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    parts = [
        {"type": "image", "image": drawing(300, 140, "ellipse", "red")},
        {"type": "text", "text": "What colour is the shape?"},
    ]
    messages = [{"role": "user", "content": parts}]
    render = functools.partial(processor.apply_chat_template, add_generation_prompt=True)
    inputs = render(messages, tokenize=True, return_dict=True, return_tensors="pt")
    expected = theirs.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
    with LLM(SMOLVLM, mm_processor_kwargs={"size": size}, **SMALL) as llm:
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=12))
    assert [*output.prompt_token_ids, *output.outputs[0].token_ids] == expected
    assert "red" in output.outputs[0].text.lower()
