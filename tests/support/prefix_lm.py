"""transformers on a prompt's embeddings, with the mask that its ranges describe."""

import functools

import pytest
import torch


@functools.cache
def _oracle(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def assert_follows_oracle(model, prompt, answer, tolerance=1e-4):
    oracle = _oracle(model)
    table = oracle.get_input_embeddings().weight
    if "prompt_embeds" in prompt:
        rows = torch.as_tensor(prompt["prompt_embeds"])
        if "prompt_token_ids" in prompt:
            is_token = torch.tensor(prompt["prompt_is_token_ids"])[:, None]
            rows = table[prompt["prompt_token_ids"]].where(is_token, rows)
    else:
        rows = table[prompt["prompt_token_ids"]]
    inputs = torch.cat((rows, table[answer.token_ids]))
    visible = torch.ones(len(inputs), len(inputs), dtype=torch.bool).tril()
    for start, end in prompt.get("bidirectional_ranges", ()):
        visible[start:end, start:end] = True
    mask = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)
    logits = oracle(inputs_embeds=inputs[None], attention_mask=mask[None, None]).logits[0]
    expected = logits[len(rows) - 1 : -1].log_softmax(-1)
    for step, row in zip(answer.logprobs, expected, strict=True):
        found = [score.logprob for score in step.values()]
        assert found == pytest.approx(row[list(step)].tolist(), abs=tolerance)
