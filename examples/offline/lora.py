"""Answer one prompt with the base model and with a LoRA adapter, in one batch."""

from argparse import ArgumentParser

from hexinfer import LLM, LoRARequest, SamplingParams

parser = ArgumentParser(description=__doc__)
parser.add_argument("adapter", help="A folder that PEFT saved, or a hub name.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
flags = parser.parse_args()

llm = LLM(model=flags.model, enable_lora=True, max_loras=1, max_lora_rank=64)
adapters = {"base": None, "tuned": LoRARequest("tuned", 1, flags.adapter)}
results = llm.generate(
    ["The capital of France is"] * len(adapters),
    SamplingParams(temperature=0, max_tokens=4),
    lora_request=list(adapters.values()),
)
for name, result in zip(adapters, results, strict=True):
    print(f"{name}: {result.outputs[0].text!r}")
