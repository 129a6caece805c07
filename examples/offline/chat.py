"""Answer conversations, with the engine's options and the sampling taken from flags."""

from argparse import ArgumentParser

from hexinfer import LLM, EngineArgs

parser = EngineArgs.add_cli_args(ArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-tokens", type=int, default=12)
parser.add_argument("--temperature", type=float, default=0)
flags = vars(parser.parse_args())
max_tokens, temperature = flags.pop("max_tokens"), flags.pop("temperature")

llm = LLM(**flags)
params = llm.get_default_sampling_params()
params.max_tokens = max_tokens
params.temperature = temperature

conversations = [
    [{"role": "user", "content": f"What is the capital of {country}?"}]
    for country in ("France", "Japan")
]
for result in llm.chat(conversations, params, use_tqdm=False):
    print(result.outputs[0].text)
