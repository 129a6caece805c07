"""Hold answers to a choice, a regex, a pydantic model and a grammar."""

from typing import Literal

from pydantic import BaseModel

from hexinfer import LLM, SamplingParams, StructuredOutputsParams


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


SUM = 'root ::= digit " + " digit\ndigit ::= [1-9]'
tasks = {
    "The sky on a clear day is ": StructuredOutputsParams(choice=["blue", "green"]),
    "The first Moon landing was in ": StructuredOutputsParams(regex=r"19\d\d"),
    "My pet, as JSON: ": StructuredOutputsParams(json=Pet.model_json_schema()),
    "A sum that makes five: ": StructuredOutputsParams(grammar=SUM),
}
params = [
    SamplingParams(temperature=0, max_tokens=200, structured_outputs=structure)
    for structure in tasks.values()
]
llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)
for result in llm.generate(list(tasks), sampling_params=params):
    print(" ".join(result.outputs[0].text.split()))
