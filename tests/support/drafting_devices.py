"""What every device must do with drafts, where bits are not promised."""

from hexinfer import LLM, SamplingParams, StructuredOutputsParams
from support.models import random_prompt
from support.prefix_lm import assert_follows_oracle
from support.speculators import (
    ALWAYS,
    Eagle3Oracle,
    MtpOracle,
    assert_head_follows,
    draft_logits,
    save_eagle3,
    save_with_mtp,
)

METHODS = ("draft_model", "eagle3", "mtp")


def assert_drafts(method, target, folder, *, sequences=2, tokens=12, **options):
    """The answers' scores are transformers', and so are a head's logits. Returns the plan."""
    config, oracle = {"model": target, "quantization": "none"}, None
    if method == "eagle3":
        config["model"] = save_eagle3(folder, target, norm_before_residual=True)
        oracle = Eagle3Oracle(folder, target)
    elif method == "mtp":
        target, config = save_with_mtp(folder, "glm4_moe"), {"method": "mtp"}
        oracle = MtpOracle(target)
    prompts = [random_prompt(9, seed) for seed in range(sequences)]
    params = [SamplingParams(max_tokens=tokens, logprobs=1, seed=1, allowed_token_ids=[5, 6])]
    params *= sequences
    if method == "draft_model":
        form = StructuredOutputsParams(regex="[ab]cd[ef]+")
        params[0] = params[0].replace(
            allowed_token_ids=None, structured_outputs=form, presence_penalty=1
        )
    config |= ALWAYS | {"prompt_lookup_min": 64}
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 24, "max_model_len": 64}
    with (
        LLM(target, speculative_config=config, **limits, **options) as llm,
        draft_logits() as found,
    ):
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            assert_follows_oracle(target, prompt, result.outputs[0])
        stats = llm.engine.stats()
    assert stats.accepted_tokens
    if oracle:
        assert_head_follows(oracle, found[-6:], 1e-3)
    else:
        assert stats.accepted_tokens == stats.draft_tokens
    return llm.plan
