"""Drive the engine a step at a time, adding a request at each."""

from hexinfer import EngineArgs, LLMEngine, SamplingParams

engine = LLMEngine.from_engine_args(EngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct"))
queue = [
    ("Monday, Tuesday, Wednesday,", SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=1)),
    ("My favourite animal is", SamplingParams(n=2, top_k=5, presence_penalty=0.3, max_tokens=6)),
]
while queue or engine.has_unfinished_requests():
    if queue:
        prompt, params = queue.pop()
        engine.add_request(str(len(queue)), prompt, params)
    for result in engine.step():
        if result.finished:
            print(result.request_id, [answer.text for answer in result.outputs])
