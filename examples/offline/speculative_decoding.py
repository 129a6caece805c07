"""Draft tokens by prompt lookup, which pays where an answer repeats its prompt."""

from hexinfer import LLM, SamplingParams

llm = LLM(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    speculative_config={"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4},
    disable_log_stats=True,
)
line = "The ferry leaves the north pier at nine.\n"
[result] = llm.generate(line * 3 + "The ferry", SamplingParams(temperature=0, stop="\n"))
print(result.outputs[0].text)
