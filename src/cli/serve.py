"""The `serve` command."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ..domain import EngineOptions, HexinferError
from ..domain.checks import brief, one_of
from ..domain.units import parse_bytes
from ..engine import AsyncEngine
from ..server.settings import MAX_BODY_BYTES, MAX_QUEUE_LENGTH, MAX_STREAM_DELAY, ServerSettings
from ..wiring import build_engine
from .options import ModelArgument, with_engine_options

T = TypeVar("T")
_log = logging.getLogger("hexinfer")
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, **settings)


@with_engine_options
def serve(
    model: ModelArgument,
    *,
    host: Annotated[str, _flag("0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _flag("0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[list[str] | None, _flag("Names for the model.")] = None,
    api_key: Annotated[
        list[str] | None, _flag("Keys to accept. By default HEXINFER_API_KEY or VLLM_API_KEY.")
    ] = None,
    chat_template: Annotated[str | None, _flag("A Jinja template, or its file.")] = None,
    default_chat_template_kwargs: Annotated[str, _flag("The template's variables, as JSON.")] = "",
    enable_auto_tool_choice: Annotated[
        bool, _flag("Let the model decide whether to call a tool.")
    ] = False,
    tool_call_parser: Annotated[str | None, _flag("hermes (Qwen too) or llama3_json.")] = None,
    reasoning_parser: Annotated[str | None, _flag("qwen3 or deepseek_r1.")] = None,
    generation_config: Annotated[
        str, _flag("auto samples as the model suggests; vllm uses neutral defaults.")
    ] = "auto",
    override_generation_config: Annotated[str, _flag("Sampling defaults, as JSON.")] = "",
    allowed_origins: Annotated[str, _flag("Web origins that may call, as a JSON list.")] = "",
    max_body_bytes: Annotated[str, _flag("The largest request.")] = f"{MAX_BODY_BYTES >> 20}MiB",
    max_queue_length: Annotated[
        int, _flag("Answers that may wait beyond --max-num-seqs.", min=0)
    ] = MAX_QUEUE_LENGTH,
    max_stream_delay: Annotated[
        float, _flag("Seconds that a busy server may gather a stream's tokens.", min=0)
    ] = MAX_STREAM_DELAY,
    shutdown_timeout: Annotated[
        int, _flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 300,
    ssl_certfile: Annotated[Path | None, _flag("Serve HTTPS.", exists=True)] = None,
    ssl_keyfile: Annotated[Path | None, _flag("The certificate's key.", exists=True)] = None,
    uvicorn_log_level: Annotated[str, _flag("info logs each request.")] = "warning",
    disable_uvicorn_access_log: Annotated[
        bool, _flag("Log no request.", "--disable-uvicorn-access-log", hidden=True)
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
        max_queue_length=max_queue_length,
        max_stream_delay=max_stream_delay,
    )
    engine_options = EngineOptions.from_keywords(options)
    if ssl_keyfile and not ssl_certfile:
        raise HexinferError("--ssl-keyfile needs --ssl-certfile.")

    from ..server.app import build_app
    from ..server.listener import ListenerSettings, bind, is_loopback, listen

    listener = ListenerSettings(
        host=host,
        port=port,
        shutdown_timeout=shutdown_timeout,
        log_level=one_of("--uvicorn-log-level", uvicorn_log_level, _LOG_LEVELS),
        access_log=not disable_uvicorn_access_log,
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
    )
    logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
    with bind(listener) as bound:
        if not (settings.api_keys or is_loopback(bound)):
            _log.warning("Anyone who can reach %s may use the model. Set --api-key.", host)
        with contextlib.closing(AsyncEngine(build_engine(model, engine_options))) as engine:
            listen(build_app(engine, settings), bound, listener)


def _json(flag: str, text: str, kind: type[T]) -> T:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text) if text else kind(), kind):
            return value
    shape = "list" if kind is list else "object"
    raise HexinferError(f"{flag} must be a JSON {shape}, not {brief(text)}.")


def _template(given: str | None) -> str | None:
    if given is None:
        return None
    from ..adapters.huggingface.chat_template import check_chat_template

    try:
        inline = "{{" in given or "{%" in given
        text = given if inline else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise HexinferError(f"--chat-template is neither Jinja nor a file: {error}.") from None
    check_chat_template(text)
    return text
