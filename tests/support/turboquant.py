"""A model deep enough for TurboQuant, and transformers with its inner layers' K and V quantised."""

import inspect

import torch

from hexinfer import SamplingParams
from hexinfer.domain import DType, KVDType, Layout
from hexinfer.domain.cache.turboquant import TURBOQUANT_BACKEND
from hexinfer.testing.harness.harness import Harness
from hexinfer.testing.harness.variants import Variant
from hexinfer.testing.oracles import turboquant as oracle
from support.models import save_tiny_model

PRESETS = [preset.value for preset in oracle.BITS]
LAYERS = 6


def packed_rig(adapter, preset, dtype="float32"):
    variant = Variant(
        dtype=DType(dtype),
        linear_backend="native",
        backend=TURBOQUANT_BACKEND,
        kv_dtype=KVDType(preset),
        layout=Layout.NHD,
    )
    return Harness(adapter, variant, threads=1)


def save_deep_model(folder, **settings):
    """Heads of 40 end half way through a vector, and are no power of two."""
    window = {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 3}
    shape = {"num_hidden_layers": LAYERS, "hidden_size": 48, "intermediate_size": 48}
    return save_tiny_model(folder, "qwen3", head_dim=40, **window, **shape, **settings)


def stored_keys(keys, bits, scale):
    if bits == 8:
        return (keys / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    turned, levels = oracle.turned(keys), oracle.levels(bits)
    unit = turned / turned.square().mean(-1, keepdim=True).sqrt()
    chosen = levels[(unit[..., None] - levels).abs().argmin(-1)]
    gain = (turned.norm(dim=-1, keepdim=True) / chosen.norm(dim=-1, keepdim=True)).half()
    return (gain * chosen @ oracle.turned(torch.eye(keys.shape[-1])).T).float()


def stored_values(values, bits):
    low, high = values.double().aminmax(dim=-1, keepdim=True)
    minimum, step = low.half().double(), ((high - low) / (2**bits - 1)).half().double()
    return (minimum + step * ((values - minimum) / step).round().clamp(0, 2**bits - 1)).float()


def quantised_logprobs(model, token_ids, preset, key_scale=1.0):
    """As `oracle_logprobs`, for a text shorter than the window."""
    from transformers import AutoModelForCausalLM, DynamicCache

    bits = oracle.BITS[KVDType(preset)]

    class Quantising(DynamicCache):
        def update(self, keys, values, layer, *more, **named):
            if 2 <= layer < LAYERS - 2:
                keys = stored_keys(keys, bits["key"], key_scale)
                values = stored_values(values, bits["value"])
            return super().update(keys, values, layer, *more, **named)

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(loaded.forward).parameters else "past_key_values"
    with torch.no_grad():
        output = loaded(torch.tensor([token_ids]), **{name: Quantising(config=loaded.config)})
    return output.logits[0].log_softmax(-1)


def scored_answer(llm, prompt, new_tokens):
    """The prompt and a greedy answer, and the log-probability of each token but the first."""
    params = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    output = llm.generate([prompt], params)[0]
    ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return ids, torch.tensor([step[t].logprob for t, step in zip(ids[1:], steps, strict=True)])


def chosen(logprobs, ids):
    return logprobs[range(len(ids) - 1), ids[1:]]
