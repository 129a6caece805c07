"""Tiny models that take images, and transformers' Pillow processors and models as their oracle."""

import base64
import functools
import io
import json
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hexinfer import LLM, SamplingParams
from hexinfer.testing.oracles.transformers import tiny_config
from support.families import SETTINGS
from support.models import save_byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# After the byte tokenizer's own.
SPECIAL = (
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<|image>", "<image|>", "<|image|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
)
IDS = {text: token for token, text in enumerate(SPECIAL, 258)}
MARKERS = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
}
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=20, ignore_eos=True)

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '(MARKER)' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
_SIGLIP = _TOWER | {"num_attention_heads": 2, "patch_size": 4}
_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}


def _gemma4(text, **vision):
    tower = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "patch_size": 2}
    settings = {
        "text_config": text,
        "vision_config": _TOWER | tower | {"position_embedding_size": 210} | vision,
        "boi_token_id": IDS["<|image>"],
        "eoi_token_id": IDS["<image|>"],
        "image_token_id": IDS["<|image|>"],
    }
    return "gemma4", settings, "Gemma4", {"patch_size": 2, "max_soft_tokens": 70}


def _qwen(model_type):
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
    text = SETTINGS[model_type]["text_config"]
    rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}
    settings = {
        "text_config": text | {"rope_parameters": rope, "head_dim": 16},
        "vision_config": {"hidden_size": 32, "intermediate_size": 24} | tower,
        "vision_start_token_id": IDS["<|vision_start|>"],
        "vision_end_token_id": IDS["<|vision_end|>"],
        "image_token_id": IDS["<|image_pad|>"],
    }
    size = {"shortest_edge": 256, "longest_edge": 64 * 40}
    return model_type, settings, "Qwen2VL", {"patch_size": 4, "size": size, **_LEVELS}


# Each has a model_type, its settings, and its image processor's name and settings.
MODELS = {
    "idefics3": (
        "idefics3",
        {
            "text_config": {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 16},
            "image_token_id": IDS["<image>"],
        },
        "Idefics3",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, **_LEVELS},
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": SETTINGS["gemma3"]["text_config"],
            "vision_config": _SIGLIP | {"image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "boi_token_index": IDS["<start_of_image>"],
            "eoi_token_index": IDS["<end_of_image>"],
            "image_token_index": IDS["<image_soft_token>"],
        },
        "Gemma3",
        {"size": {"height": 40, "width": 40}, "image_seq_length": 25, **_LEVELS},
    ),
    "gemma4-small": _gemma4(
        {"model_type": "gemma4_text", **SETTINGS["gemma4_text"]}, use_clipped_linears=True
    ),
    "gemma4": _gemma4(
        SETTINGS["gemma4"]["text_config"] | {"use_bidirectional_attention": "vision"},
        standardize=True,
    ),
    "qwen3_5": _qwen("qwen3_5"),
    "qwen3_5_moe": _qwen("qwen3_5_moe"),
}


def picture(width, height, seed=0):
    """Blots of colour, so that resizing leaves them distinct."""
    blots = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.NEAREST)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def scores(output):
    """The log-probabilities of the likeliest tokens at each step."""
    return [{t: each.logprob for t, each in step.items()} for step in output.outputs[0].logprobs]


def image_prompt(name, images, text="What is it?"):
    marker = MARKERS[MODELS[name][0].removesuffix("_moe")]
    words = "".join(f"Look {at}: {marker}" for at in range(len(images)))
    return {"prompt": f"{words} {text}", "multi_modal_data": {"image": images}}


def fixture_prompt(name):
    """What tests/data/mmproj has the answers to."""
    return image_prompt(name, [picture(45, 30)])


def check_against_transformers(name, folder, **options):
    """Steps end inside images, and hold both prompts. Returns the plan."""
    model = VisionModel(name, folder)
    prompts = [
        model.prompt([picture(50, 31), picture(9, 70, 1)]),
        model.prompt([picture(120, 120, 2)], "And this one, which is a little larger?"),
    ]
    limits = {"max_model_len": 400, "max_num_seqs": 4, "max_num_batched_tokens": 75}
    with LLM(folder, dtype="float32", **limits, **options) as llm:
        outputs = llm.generate(prompts, SCORED, use_tqdm=False)
    assert max(map(model.error, prompts, outputs)) < 1e-3
    return llm.plan


class VisionModel:
    def __init__(self, name, folder, text=None):
        """`text` has changes to the language model's settings."""
        import transformers

        self.model_type, settings, kind, processing = MODELS[name]
        settings = settings | {"text_config": settings["text_config"] | (text or {})}
        if self.model_type.startswith("qwen"):
            width = {"out_hidden_size": settings["text_config"].get("hidden_size", 64)}
            settings["vision_config"] = settings["vision_config"] | width
        self.folder, self.prompt = Path(folder), functools.partial(image_prompt, name)
        config = json.dumps(tiny_config(self.model_type, settings))
        (self.folder / "config.json").write_text(config)
        config = transformers.AutoConfig.from_pretrained(self.folder)
        self.model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        for key, tensor in self.model.state_dict().items():
            random = torch.Generator().manual_seed(zlib.crc32(key.encode()))
            tensor.normal_(1 if "norm" in key or "_scal" in key else 0, 0.15, generator=random)
            if key.endswith(("put_min", "put_max")):
                tensor += 1.2 if key.endswith("max") else -1.2
            tensor.copy_(tensor.bfloat16())  # so that a GGUF file holds it exactly
        self.model.save_pretrained(self.folder)
        self.images = getattr(transformers, f"{kind}ImageProcessorPil")(**processing)
        self.images.save_pretrained(self.folder)
        self._save_tokenizer()

    def inputs(self, prompt):
        import transformers

        text, images = prompt["prompt"], prompt["multi_modal_data"]["image"]
        names = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        }
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, extra_special_tokens=names
        )
        if self.model_type == "idefics3":
            processor = transformers.Idefics3Processor(self.images, tokenizer, image_seq_len=4)
        elif self.model_type == "gemma3":
            processor = transformers.Gemma3Processor(self.images, tokenizer, image_seq_length=25)
        else:
            return self._without_processor(text, images, tokenizer)
        return dict(processor(text=text, images=images, return_tensors="pt"))

    def logprobs(self, prompt, answer):
        """The prompt's tokens, and the log-probabilities before each of the answer's."""
        inputs, more = self.inputs(prompt), torch.tensor([answer])[:, :-1]
        ids = inputs["input_ids"][0].tolist()
        inputs.pop("attention_mask", None)
        for key in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[key] = torch.cat([inputs[key], more * (key == "input_ids")], 1)
        with torch.no_grad():
            logits = self.model(**inputs, use_cache=False).logits
        return ids, logits[0, len(ids) - 1 :].log_softmax(-1)

    def error(self, prompt, output):
        """The largest difference of a log-probability from transformers'."""
        ids, expected = self.logprobs(prompt, list(output.outputs[0].token_ids))
        assert list(output.prompt_token_ids) == ids
        steps = zip(scores(output), expected, strict=True)
        return max(abs(ours - row[token]) for step, row in steps for token, ours in step.items())

    def _without_processor(self, text, images, tokenizer):
        """These families' processors need torchvision, for video."""
        inputs = dict(self.images(images, return_tensors="pt"))
        if self.model_type == "gemma4":
            token, form = "<|image|>", "<|image>{}<image|>"
            counts = inputs.pop("num_soft_tokens_per_image")
        else:
            token, form, counts = "<|image_pad|>", "{}", inputs["image_grid_thw"].prod(1) // 4
        text = text.replace(token, "{}").format(*(form.format(token * int(n)) for n in counts))
        ids = torch.tensor([tokenizer.encode(text)])
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IDS[token]).long()}

    def _save_tokenizer(self):
        from tokenizers import Tokenizer

        marker = MARKERS[self.model_type.removesuffix("_moe")]
        save_byte_tokenizer(self.folder, chat_template=_TEMPLATE.replace("MARKER", marker))
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(SPECIAL))
        tokenizer.save(str(self.folder / "tokenizer.json"))
