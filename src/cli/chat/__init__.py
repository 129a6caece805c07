"""The `chat` command."""

import functools
from typing import Any

from ...llm import LLM
from .. import answering
from ..options import ModelArgument, SystemFlag, with_engine_options
from ..sampling import MaxTokens, given_settings, sampling_params, with_sampling_flags
from .conversation import Conversation
from .session import Session


@with_engine_options
@with_sampling_flags
def chat(
    model: ModelArgument,
    *,
    system: SystemFlag = None,
    chat_template: answering.ChatTemplate = None,
    default_chat_template_kwargs: answering.TemplateVariables = "",
    max_tokens: MaxTokens = 1024,
    sampling: dict[str, object],
    options: dict[str, Any],
) -> None:
    """Hold a conversation in the terminal."""
    given = given_settings(**sampling, max_tokens=max_tokens)
    with LLM(model, **options) as llm:
        prepare = functools.partial(
            llm.engine.prepare_chat,
            params=sampling_params(llm.engine, given),
            chat_template=chat_template,
            chat_template_kwargs=default_chat_template_kwargs,
        )
        prepare([{"role": "user", "content": "Hello"}])  # refuses a model with no template
        Session(llm.engine, prepare, Conversation(system or "")).run()
