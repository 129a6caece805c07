"""scripts/test-examples runs `mypy --strict` on this, which fails if an ignored error is gone."""

from hexinfer import LLM, EngineArgs, EngineKeywords, SamplingParams, TokensPrompt


def wrong_uses(llm: LLM, params: SamplingParams) -> None:
    LLM("model", max_model_length=4096)  # type: ignore[call-arg]
    LLM("model", max_model_len="4096")  # type: ignore[arg-type]
    EngineArgs("model", enforce_eager="yes")  # type: ignore[arg-type]
    params.replace(temprature=0)  # type: ignore[call-arg]
    params.replace(max_tokens=1.5)  # type: ignore[arg-type]
    params.top_k = "all"  # type: ignore[assignment]
    TokensPrompt(prompt_token_ids=["a"])  # type: ignore[list-item]
    if llm.generate("a")[0].outputs[0].finish_reason == "eos":  # type: ignore[comparison-overlap]
        pass


def right_uses(params: SamplingParams) -> bool:
    shared: EngineKeywords = {"max_model_len": 4096, "kv_cache_memory_bytes": "2GiB"}
    [result] = LLM("model", **shared).generate("a", params.replace(stop=["."], max_tokens=None))
    return result.outputs[0].finish_reason == "length"
