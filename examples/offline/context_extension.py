"""Run past the length that a model was trained for, by overriding its config with YaRN."""

from hexinfer import LLM, SamplingParams

TRAINED, FACTOR = 8192, 2
yarn = {
    "rope_type": "yarn",
    "rope_theta": 100_000,
    "factor": FACTOR,
    "original_max_position_embeddings": TRAINED,
}
llm = LLM(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    hf_overrides={"rope_parameters": yarn},
    max_model_len=TRAINED * FACTOR,
)
question = [{"role": "user", "content": "What is the capital of Germany?"}]
print(llm.chat(question, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text)
