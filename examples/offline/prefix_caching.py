"""Ask several questions about one document, which is computed once."""

from hexinfer import LLM, SamplingParams

document = "".join(f"Locker {number} holds {number * 7} marbles.\n" for number in range(1, 9))
llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", enable_prefix_caching=True)


def ask(label: str, locker: int) -> None:
    prompt = f"{document}So locker {locker} holds"
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=4))
    print(f"{label}: {result.num_cached_tokens} tokens cached;{result.outputs[0].text}")


ask("cold", 2)
ask("warm", 5)
llm.reset_prefix_cache()
ask("reset", 5)
