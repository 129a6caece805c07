"""Planning for well-known shapes on declared devices, and following a refusal's advice."""

import re

import attrs
import pytest

from hexinfer.adapters import cpu_arm, cpu_riscv, cuda, xpu
from hexinfer.domain import EngineOptions, Fields, HexinferError, make_plan
from hexinfer.models import Llama

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}
LLAMA_3B = LLAMA_8B | {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "tie_word_embeddings": True,
}
LLAMA_1B = LLAMA_3B | {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32}

PROFILES = {
    profile.name: (platform, profile.device)
    for platform in (
        module.hexinfer_adapter().platform for module in (cuda, xpu, cpu_arm, cpu_riscv)
    )
    for profile in platform.profiles
}


def model_spec(config=LLAMA_1B, **changes):
    return Llama(Fields(config | changes, "config.json")).spec


SMALL = model_spec()


def windowed(layers, window=1024, period=6, **global_shape):
    """Every `period`th layer has no window."""
    model = model_spec(num_hidden_layers=layers)
    attention = (
        attrs.evolve(each, **{"window": window} if number % period else global_shape)
        for number, each in enumerate(model.attention, 1)
    )
    return attrs.evolve(model, attention=tuple(attention))


def plan_on(target, model=SMALL, *, facts=None, environment=None, measured=None, **options):
    """`target` is a profile's name or a (platform, device) pair. `facts` changes the device."""
    platform, device = PROFILES[target] if isinstance(target, str) else target
    device = attrs.evolve(device, **facts or {})
    return make_plan(
        model,
        platform,
        device,
        EngineOptions(**options),
        environment=environment,
        measured=measured,
    )


def refusal(*arguments, **keywords):
    with pytest.raises(HexinferError) as caught:
        plan_on(*arguments, **keywords)
    return str(caught.value)


def suggestions(message):
    """Each alternative after "Run with", as engine options."""
    _, _, advice = message.partition("Run with ")
    return [
        {flag.replace("-", "_"): _value(text) for flag, text in re.findall(r"--(\S+) (\S+)", each)}
        for each in advice.removesuffix(".").split(" or ")
        if each
    ]


def _value(text):
    if text.isdigit():
        return int(text)
    return float(text) if re.fullmatch(r"[\d.]+", text) else text
