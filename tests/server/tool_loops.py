"""A streamed tool loop in each client, as its own manual writes one.

It runs in the clients' environment: tool_loops.py URL MODEL. For each loop it prints a line of
JSON with the cities that the tool was asked about, and the text that was streamed after that.
"""

import asyncio
import json
import sys

URL, MODEL = sys.argv[1:]
OPENAI = {"base_url": f"{URL}/v1", "api_key": "unused"}
ANTHROPIC = {"base_url": URL, "api_key": "unused"}
QUESTION = "Write a <tool_call> for the weather in Paris."
ASK = {"role": "user", "content": QUESTION}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Gets the weather in a city.", "parameters": CITY}
TURNS = 4
cities, pieces = [], []


def get_weather(city: str) -> str:
    """Gets the weather in a city."""
    cities.append(city)
    pieces.clear()
    # Without the second sentence, so small a model would call again.
    return "It is 12 degrees in Paris. Tell the user: how warm is it?"


async def openai_chat():
    import openai

    client, messages = openai.OpenAI(**OPENAI), [ASK]
    tools = [{"type": "function", "function": FUNCTION}]
    for _ in range(TURNS):
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            pieces.extend(event.delta for event in stream if event.type == "content.delta")
            messages.append(message := stream.get_final_completion().choices[0].message)
        if not message.tool_calls:
            return
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def openai_responses():
    import openai

    client, turn = openai.OpenAI(**OPENAI), {"input": QUESTION}
    tools = [{"type": "function", **FUNCTION}]
    for _ in range(TURNS):
        with client.responses.stream(model=MODEL, tools=tools, **turn) as stream:
            pieces.extend(e.delta for e in stream if e.type == "response.output_text.delta")
            response = stream.get_final_response()
        outputs = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": get_weather(**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if not outputs:
            return
        turn = {"previous_response_id": response.id, "input": outputs}


async def openai_agents():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(**OPENAI))
    agent = agents.Agent(name="Weather", model=MODEL, tools=[agents.function_tool(get_weather)])
    async for event in agents.Runner.run_streamed(agent, QUESTION, max_turns=TURNS).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            pieces.append(event.data.delta)


async def anthropic_runner():
    import anthropic

    tools = [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic(**ANTHROPIC).beta.messages.tool_runner(
        model=MODEL, max_tokens=200, messages=[ASK], tools=tools, stream=True, max_iterations=TURNS
    )
    for stream in runner:
        pieces.extend(stream.text_stream)


async def pydantic_ai_with(model):
    import pydantic_ai

    async def note(context, events):
        async for event in events:
            if isinstance(event, pydantic_ai.PartStartEvent) and event.part.part_kind == "text":
                pieces.append(event.part.content)
            elif isinstance(delta := getattr(event, "delta", None), pydantic_ai.TextPartDelta):
                pieces.append(delta.content_delta)

    await pydantic_ai.Agent(model, tools=[get_weather]).run(QUESTION, event_stream_handler=note)


async def pydantic_ai_responses():
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    await pydantic_ai_with(OpenAIResponsesModel(MODEL, provider=OpenAIProvider(**OPENAI)))


async def pydantic_ai_messages():
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    await pydantic_ai_with(AnthropicModel(MODEL, provider=AnthropicProvider(**ANTHROPIC)))


def langchain_with(model):
    from langchain.agents import create_agent

    agent = create_agent(model, [get_weather])
    for chunk, origin in agent.stream({"messages": [ASK]}, stream_mode="messages"):
        if origin["langgraph_node"] == "model":
            pieces.append(chunk.text)


async def langchain_chat():
    from langchain_openai import ChatOpenAI

    langchain_with(ChatOpenAI(model=MODEL, **OPENAI))


async def langchain_messages():
    from langchain_anthropic import ChatAnthropic

    langchain_with(ChatAnthropic(model=MODEL, **ANTHROPIC))


for loop in (
    *(openai_chat, openai_responses, openai_agents, anthropic_runner),
    *(pydantic_ai_responses, pydantic_ai_messages, langchain_chat, langchain_messages),
):
    cities.clear()
    asyncio.run(loop())
    print(json.dumps({"loop": loop.__name__, "cities": cities, "pieces": pieces}), flush=True)
