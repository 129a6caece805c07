"""Tiny MTP and EAGLE-3 checkpoints, and their logits as transformers' layers compute them."""

import contextlib
import json
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from hexinfer.engine.speculation.network import NetworkProposer
from support.families import contract
from support.models import edit_json

ALWAYS = {"adaptive": False, "num_speculative_tokens": 3}
_QWEN_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.normal(float("norm" in name), 0.15, shape, generator=generator)
        for name, shape in shapes.items()
    }


def save_with_mtp(folder, model_type):
    """A model's last layer becomes its MTP layer, under the names that real checkpoints use."""
    tiny, qwen = contract(model_type), model_type.startswith("qwen")
    kinds = ["linear_attention", "full_attention", "full_attention"]
    tiny.settings = (
        tiny.settings | {"num_hidden_layers": 3} | ({"layer_types": kinds} if qwen else {})
    )
    tiny.settings.pop("mlp_only_layers", None)
    tiny.tiny_model(folder).save(folder)
    config = json.loads((folder / "config.json").read_text())
    tensors, width = load_file(folder / "model.safetensors"), config["hidden_size"]
    if qwen:
        tensors = {_as_qwens(name): tensor for name, tensor in tensors.items()}
        added = {f"mtp.{name}.weight": (width,) for name in _QWEN_NORMS}
        added["mtp.fc.weight"] = (width, 2 * width)
    else:
        norms = ("enorm", "hnorm", "shared_head.norm")
        added = {f"model.layers.2.{name}.weight": (width,) for name in norms}
        added["model.layers.2.eh_proj.weight"] = (width, 2 * width)
    save_file(tensors | _random(added), folder / "model.safetensors", {"format": "pt"})
    by_layer = {key: config[key][:2] for key in ("layer_types", "mlp_layer_types") if key in config}
    edit_json(folder / "config.json", num_hidden_layers=2, **by_layer)
    return folder


def _as_qwens(name):
    head, found, rest = name.partition("layers.2.")
    return f"mtp.layers.0.{rest}" if found else head


def _load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


class MtpOracle:
    """transformers' own MTP model, which it loads from the checkpoint."""

    def __init__(self, folder):
        from transformers.modeling_layers import MtpModel

        self.target = target = _load(folder)
        config = target.config
        config.num_mtp_layers = 1
        if kinds := getattr(config, "layer_types", None):
            config.mtp_layer_types = kinds[-1:]
        config.mtp_mlp_layer_types = ["sparse"]
        # It looks for the layer's number in the real model.
        target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\.", r"^mtp\."]
        self.head = MtpModel.from_pretrained(target)

    def states(self, ids):
        return self.target.model(ids).last_hidden_state

    def run(self, ids, states):
        positions = torch.arange(ids.shape[1])[None]
        states = self.head.forward_layer(0, states, positions, None, input_ids=ids)
        return states, self.target.lm_head(states[0, -1])


def save_eagle3(folder, target, kind="llama", drafted=100, **settings):
    layer = json.loads((target / "config.json").read_text())
    layer = layer.get("text_config", layer)
    width, vocabulary = layer["hidden_size"], layer["vocab_size"]
    layer = {"model_type": kind, "hidden_size": width, "vocab_size": vocabulary}
    layer |= {"num_hidden_layers": 1, "intermediate_size": 80, "rms_norm_eps": 1e-5}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": drafted,
        "eagle_aux_hidden_state_layer_ids": [1, 0, 2],
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    norms = ["norm", *(f"layers.0.{name}norm" for name in ("input_layer", "hidden_"))]
    norms += ["layers.0.post_attention_layernorm"]
    norms += [f"fc_norm.{index}" for index in range(3) if settings.get("fc_norm")]
    shapes = dict.fromkeys(norms, (width,))
    shapes |= {"fc": (width, 3 * width), "lm_head": (drafted, width)}
    attention = {"q_proj": (64, 2 * width), "o_proj": (width, 64)}
    attention |= dict.fromkeys(("k_proj", "v_proj"), (32, 2 * width))
    attention |= dict.fromkeys(("q_norm", "k_norm") if kind == "qwen3" else (), (16,))
    mlp = {"gate_proj": (80, width), "up_proj": (80, width), "down_proj": (width, 80)}
    shapes |= {f"layers.0.self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {f"layers.0.mlp.{name}": shape for name, shape in mlp.items()}
    if settings.get("norm_before_fc"):
        shapes["input_norm"] = (3 * width,)
    if settings.get("embed_requires_grad"):
        shapes["embed_tokens"] = (vocabulary, width)
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    if drafted < vocabulary:  # the first ten tokens, and then every third
        tensors["d2t"] = 2 * (torch.arange(drafted) - 9).clamp(min=0)
        ids = torch.arange(drafted) + tensors["d2t"]
        tensors["t2d"] = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, ids, True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class Eagle3Oracle:
    """transformers' decoder layer, with its inputs widened as the EAGLE-3 paper has them."""

    def __init__(self, folder, target):
        from transformers import AutoConfig, AutoModel

        self.target, self.config = _load(target), json.loads((folder / "config.json").read_text())
        self.tensors = load_file(folder / "model.safetensors")
        config = AutoConfig.for_model(**self.config["transformer_layer_config"])
        self.model = AutoModel.from_config(config, attn_implementation="eager")
        self.tensors.setdefault("embed_tokens.weight", self.target.get_input_embeddings().weight)
        for name, parameter in self.model.named_parameters():
            parameter.data = self.tensors[name]

    def _norm(self, name, x):
        return torch.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-5)

    def states(self, ids):
        found = {}
        readers = [*self.target.model.layers, self.target.model.norm]
        hooks = [
            reader.register_forward_pre_hook(lambda _, x, at=at: found.update({at: x[0]}))
            for at, reader in enumerate(readers)
        ]
        self.target(ids)
        for hook in hooks:
            hook.remove()
        parts = [found[at] for at in self.config["eagle_aux_hidden_state_layer_ids"]]
        if self.config.get("fc_norm"):
            parts = [self._norm(f"fc_norm.{at}", part) for at, part in enumerate(parts)]
        x = torch.cat(parts, -1)
        x = self._norm("input_norm", x) if self.config.get("norm_before_fc") else x
        return x @ self.tensors["fc.weight"].T

    def run(self, ids, x):
        model, [layer], count = self.model, self.model.layers, ids.shape[1]
        normed = self._norm("layers.0.hidden_norm", x)
        h = torch.cat((layer.input_layernorm(model.embed_tokens(ids)), normed), -1)
        mixed, _ = layer.self_attn(
            h,
            position_embeddings=model.rotary_emb(h, torch.arange(count)[None]),
            attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
        )
        x = mixed + (normed if self.config.get("norm_before_residual") else x)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        few = model.norm(x)[0, -1] @ self.tensors["lm_head.weight"].T
        logits = torch.full((model.config.vocab_size,), -torch.inf)
        logits[torch.arange(len(few)) + self.tensors.get("d2t", 0)] = few
        return model.norm(x) if self.config.get("norm_output") else x, logits


@contextlib.contextmanager
def draft_logits():
    """Collects the answer so far, the draft so far and the logits, of each draft token."""
    found, run = [], NetworkProposer._run

    def recording(self, chunks, drafts):
        proposals = run(self, chunks, drafts)
        sampled = [drafts[chunk.sequence.completion] for chunk in chunks if chunk.samples]
        for draft, logits in zip(sampled, self._bound.sampler.logits, strict=False):
            found.append(([*draft.completion.tokens], [*draft.tokens], logits.to("cpu", copy=True)))
        return proposals

    with mock.patch.object(NetworkProposer, "_run", recording):
        yield found


@torch.no_grad()
def assert_head_follows(oracle, found, tolerance=2e-4):
    """The oracle has no cache: it runs the whole text again for each token."""
    assert max(len(draft) for _, draft, _ in found) >= 1
    for tokens, draft, logits in found:
        states = oracle.states(torch.tensor([tokens[:-1]]))
        for count in range(len(draft) + 1):
            own, expected = oracle.run(torch.tensor([tokens[1:] + draft[:count]]), states)
            states = torch.cat((states, own[:, -1:]), 1)
        torch.testing.assert_close(logits.logsumexp(0), expected.logsumexp(0), atol=1e-3, rtol=0)
        known = expected.isfinite()
        torch.testing.assert_close(logits[known], expected[known], atol=tolerance, rtol=0)
