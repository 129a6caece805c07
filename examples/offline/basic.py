"""Continue several prompts in one batch."""

from hexinfer import LLM, SamplingParams

openings = ["The capital of Italy is", "Water boils at", "A good breakfast has"]
llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")
for result in llm.generate(openings, SamplingParams(temperature=0.3, top_p=0.9, seed=0)):
    print(f"{result.prompt!r} -> {result.outputs[0].text!r}")
