"""The `generate` command."""

import json
import re
import sys
from typing import Annotated, Any

import typer

from ..domain import EngineOptions, RequestError
from ..llm import LLM
from ..wiring.build import follow_if_asked
from .chat.conversation import user_message
from .chat.files import image_url, typed_path
from .flag import flag
from .options import JsonFlag, ModelArgument, SystemFlag, with_engine_options
from .sampling import MaxTokens, given_settings, sampling_params, with_sampling_flags
from .streaming import stream_answer
from .text import decoded

_URL = re.compile(r"data:|(https?|file)://", re.IGNORECASE)


@with_engine_options
@with_sampling_flags
def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - for standard input.")],
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message.")
    ] = False,
    system: SystemFlag = None,
    image: Annotated[
        list[str] | None, flag("An image's file or URL, once for each. It implies --chat.")
    ] = None,
    as_json: JsonFlag = False,
    max_tokens: MaxTokens = 256,
    sampling: dict[str, object],
    options: dict[str, Any],
) -> None:
    """Stream the answer to one prompt."""
    follow_if_asked(model, EngineOptions.from_keywords(options))  # the prompt is for rank 0 alone
    text = decoded(sys.stdin.buffer.read()) if prompt == "-" else prompt
    if not text:
        raise RequestError("The prompt is empty. Give some text.")
    images = [name if _URL.match(name) else image_url(typed_path(name)) for name in image or ()]
    given = given_settings(**sampling, max_tokens=max_tokens, logprobs=0 if as_json else None)
    engine = LLM(model, **options).engine
    params = sampling_params(engine, given)
    if chat or system or images:
        opening = [{"role": "system", "content": system}] if system else []
        request = engine.prepare_chat([*opening, user_message(text, images)], params)
    else:
        request = engine.prepare(text, params)
    answer = stream_answer(engine, request, echo=not as_json)
    if as_json:
        steps = zip(answer.token_ids, answer.logprobs or (), strict=True)
        result = {
            "text": answer.text,
            "token_ids": answer.token_ids,
            "logprobs": [step[token].logprob for token, step in steps],
            "finish_reason": answer.finish_reason,
        }
        print(json.dumps(result))
