"""The `serve` command."""

import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ..domain import EngineOptions, HexinferError
from ..domain.checks import brief, one_of
from ..domain.units import parse_bytes
from ..engine import AsyncEngine
from ..server.settings import (
    MAX_BODY_BYTES,
    MAX_BUFFERED_TOKENS,
    MAX_QUEUE_LENGTH,
    MAX_STREAM_DELAY,
    ServerSettings,
)
from ..wiring import build_engine
from ..wiring.build import follow_if_asked
from .options import ModelArgument, with_engine_options

T = TypeVar("T")
_log = logging.getLogger("hexinfer")
LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, **settings)


@with_engine_options
def serve(
    model: ModelArgument,
    *,
    host: Annotated[str, flag("0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, flag("0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[list[str] | None, flag("Names for the model.")] = None,
    api_key: Annotated[
        list[str] | None, flag("Keys to accept. By default HEXINFER_API_KEY or VLLM_API_KEY.")
    ] = None,
    chat_template: Annotated[str | None, flag("A Jinja template, or its file.")] = None,
    default_chat_template_kwargs: Annotated[str, flag("The template's variables, as JSON.")] = "",
    enable_auto_tool_choice: Annotated[
        bool, flag("Let the model decide whether to call a tool.")
    ] = False,
    tool_call_parser: Annotated[str | None, flag("hermes (Qwen too) or llama3_json.")] = None,
    reasoning_parser: Annotated[str | None, flag("qwen3 or deepseek_r1.")] = None,
    generation_config: Annotated[
        str, flag("auto samples as the model suggests; vllm uses neutral defaults.")
    ] = "auto",
    override_generation_config: Annotated[str, flag("Sampling defaults, as JSON.")] = "",
    allowed_origins: Annotated[str, flag("Web origins that may call, as a JSON list.")] = "",
    max_body_bytes: Annotated[str, flag("The largest request.")] = f"{MAX_BODY_BYTES >> 20}MiB",
    max_buffered_tokens: Annotated[
        int, flag("Tokens and log-probabilities that one response may hold unsent.", min=1)
    ] = MAX_BUFFERED_TOKENS,
    max_queue_length: Annotated[
        int, flag("Answers that may wait beyond --max-num-seqs.", min=0)
    ] = MAX_QUEUE_LENGTH,
    max_stream_delay: Annotated[
        float, flag("Seconds that a busy server may gather a stream's tokens.", min=0)
    ] = MAX_STREAM_DELAY,
    shutdown_timeout: Annotated[
        int, flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 300,
    ssl_certfile: Annotated[Path | None, flag("Serve HTTPS.", exists=True)] = None,
    ssl_keyfile: Annotated[Path | None, flag("The certificate's key.", exists=True)] = None,
    uvicorn_log_level: Annotated[str, flag("info logs each request.")] = "warning",
    disable_uvicorn_access_log: Annotated[
        bool, flag("Log no request.", "--disable-uvicorn-access-log", hidden=True)
    ] = False,
    options: dict[str, object],
) -> None:
    """Serve a model over OpenAI's API."""
    inherited = os.environ.get("HEXINFER_API_KEY") or os.environ.get("VLLM_API_KEY")
    overrides = _json("--override-generation-config", override_generation_config, dict)
    if "max_new_tokens" in overrides:
        overrides["max_tokens"] = overrides.pop("max_new_tokens")
    defaults = one_of("--generation-config", generation_config, ("auto", "vllm"))
    settings = ServerSettings(
        model=model,
        names=served_model_name or [model],
        api_keys=api_key or ([inherited] if inherited else []),
        allowed_origins=_json("--allowed-origins", allowed_origins, list),
        chat_template=_template(chat_template),
        chat_template_kwargs=_json(
            "--default-chat-template-kwargs", default_chat_template_kwargs, dict
        ),
        auto_tool_choice=enable_auto_tool_choice,
        tool_call_parser=tool_call_parser or None,
        reasoning_parser=reasoning_parser or None,
        use_generation_config=defaults == "auto",
        sampling_overrides=overrides,
        max_body_bytes=parse_bytes("--max-body-bytes", max_body_bytes),
        max_buffered_tokens=max_buffered_tokens,
        max_queue_length=max_queue_length,
        max_stream_delay=max_stream_delay,
    )
    engine_options = EngineOptions.from_keywords(options)
    if ssl_keyfile and not ssl_certfile:
        raise HexinferError("--ssl-keyfile needs --ssl-certfile.")
    follow_if_asked(model, engine_options)

    from ..server.app import build_app
    from ..server.http.listener import ListenerSettings, bind, is_loopback, listen

    listener = ListenerSettings(
        host=host,
        port=port,
        shutdown_timeout=shutdown_timeout,
        log_level=one_of("--uvicorn-log-level", uvicorn_log_level, LOG_LEVELS),
        access_log=not disable_uvicorn_access_log,
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
    )
    logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
    with bind(listener) as bound:
        if not (settings.api_keys or is_loopback(bound)):
            _log.warning("Anyone who can reach %s may use the model. Set --api-key.", host)
        with contextlib.closing(AsyncEngine(build_engine(model, engine_options))) as engine:
            if engine_options.kv_role == "prefill" and (transfer := engine.engine.kv_transfer):
                print(f"Sending KV from {transfer.address}", file=sys.stderr)
            listen(build_app(engine, settings), bound, listener)


def _json(name: str, text: str, kind: type[T]) -> T:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text) if text else kind(), kind):
            return value
    shape = "list" if kind is list else "object"
    raise HexinferError(f"{name} must be a JSON {shape}, not {brief(text)}.")


def _template(given: str | None) -> str | None:
    if given is None:
        return None
    from ..adapters.io.huggingface.chat_template import check_chat_template

    try:
        inline = "{{" in given or "{%" in given
        text = given if inline else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise HexinferError(f"--chat-template is neither Jinja nor a file: {error}.") from None
    check_chat_template(text)
    return text
