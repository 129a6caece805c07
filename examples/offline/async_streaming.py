"""Stream two answers at once from an event loop."""

import asyncio

from hexinfer import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams


async def follow(engine: AsyncLLM, request_id: str, prompt: str) -> None:
    params = SamplingParams(temperature=0, max_tokens=6, output_kind=RequestOutputKind.DELTA)
    pieces = []
    async for update in engine.generate(prompt, params, request_id=request_id):
        pieces.append(update.outputs[0].text)
        if update.finished:
            print(prompt + "".join(pieces))


async def main() -> None:
    args = AsyncEngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct", enforce_eager=True)
    engine = AsyncLLM.from_engine_args(args)
    try:
        await asyncio.gather(follow(engine, "a", "1, 2, 3,"), follow(engine, "b", "A, B, C,"))
    finally:
        engine.shutdown()


asyncio.run(main())
