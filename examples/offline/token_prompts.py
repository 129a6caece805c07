"""Apply the chat template yourself, pass token ids, and read log-probabilities."""

from dataclasses import asdict

from hexinfer import LLM, EngineArgs, SamplingParams, TextPrompt, TokensPrompt

args = EngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct", swap_space=0, trust_remote_code=True)
llm = LLM(**asdict(args))
tokenizer = llm.get_tokenizer()

question = [{"role": "user", "content": "What is the capital of Spain?"}]
text = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
ids = tokenizer.encode(text, add_special_tokens=False)

params = SamplingParams(temperature=0, max_tokens=8, logprobs=2)
for result in llm.generate([TextPrompt(prompt=text), TokensPrompt(prompt_token_ids=ids)], params):
    answer = result.outputs[0]
    print(tokenizer.decode(answer.token_ids, skip_special_tokens=True), answer.cumulative_logprob)
