"""The `serve` command."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from typing import Annotated, Any

from ..domain import EngineOptions, HexinferError
from ..domain.checks import brief
from ..domain.units import parse_bytes
from ..server import settings as limits
from ..wiring.build import follow_if_asked
from . import answering
from . import listening as flags
from .flag import flag, json_flag, seconds, size
from .options import ModelArgument, with_engine_options
from .service import Service

_log = logging.getLogger("hexinfer")


def _origins(name: str, text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        listed = json.loads(text or "[]")
        if isinstance(listed, list) and all(isinstance(origin, str) for origin in listed):
            return listed
    example = '["https://a.example"]'
    raise HexinferError(f"{name} must be a JSON list such as {example}, not {brief(text)}.")


def _default_kv_secret(api_keys: Sequence[str]) -> str | None:
    """It takes all of the keys, so that a client with one of several cannot pose as a peer."""
    return os.environ.get("HEXINFER_KV_SECRET") or "\n".join(sorted(set(api_keys))) or None


@with_engine_options
def serve(
    model: ModelArgument,
    *,
    config: flags.Config = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    root_path: flags.RootPath = "",
    served_model_name: answering.ModelNames = None,
    lora_modules: answering.LoraModules = None,
    api_key: Annotated[
        list[str] | None,
        flags.key_flag("Keys to accept. By default HEXINFER_API_KEY or VLLM_API_KEY."),
    ] = None,
    chat_template: answering.ChatTemplate = None,
    default_chat_template_kwargs: answering.TemplateVariables = "",
    tool_call_parser: answering.ToolCallParser = None,
    reasoning_parser: answering.ReasoningParser = None,
    generation_config: answering.GenerationConfig = "auto",
    override_generation_config: answering.SamplingOverrides = "",
    allowed_origins: Annotated[
        Any, json_flag("Web origins that may call, as a JSON list.", _origins)
    ] = "",
    max_body_bytes: Annotated[
        str | None,
        flag(
            f"The largest request: {limits.MAX_BODY_BYTES >> 20}MiB by default, or "
            f"{limits.MAX_BODY_BYTES_WITH_IMAGES >> 20}MiB for a model that takes images.",
            read=size,
        ),
    ] = None,
    max_store_bytes: Annotated[
        str, flag("Memory for stored responses. 0 stores none.", read=size)
    ] = f"{limits.MAX_STORE_BYTES >> 20}MiB",
    max_buffered_tokens: Annotated[
        int, flag("Tokens and log-probabilities that one response may hold unsent.", min=1)
    ] = limits.MAX_BUFFERED_TOKENS,
    max_queue_length: Annotated[
        int, flag("Answers that may wait beyond --max-num-seqs.", min=0)
    ] = limits.MAX_QUEUE_LENGTH,
    max_stream_delay: Annotated[
        float, flag("Seconds that a busy server may gather a stream's tokens.", min=0)
    ] = limits.MAX_STREAM_DELAY,
    keep_alive_interval: flags.KeepAlive = limits.KEEP_ALIVE_INTERVAL,
    shutdown_timeout: flags.ShutdownTimeout = 300,
    ssl_certfile: flags.Certificate = None,
    ssl_keyfile: flags.PrivateKey = None,
    disable_log_requests: flags.NoRequestLog = False,
    disable_log_stats: Annotated[
        bool, flag("Write no periodic line of rates.", "--disable-log-stats")
    ] = False,
    log_stats_interval: Annotated[
        float, flag("Seconds between those lines.", read=seconds)
    ] = limits.LOG_STATS_INTERVAL,
    uvicorn_log_level: flags.LogLevel = "warning",
    disable_uvicorn_access_log: Annotated[
        bool, flag("Log no request.", "--disable-uvicorn-access-log", hidden=True)
    ] = False,
    options: dict[str, object],
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    inherited = os.environ.get("HEXINFER_API_KEY") or os.environ.get("VLLM_API_KEY")
    settings = limits.ServerSettings(
        model=model,
        names=served_model_name or [model],
        lora_modules=answering.lora_modules(lora_modules),
        api_keys=api_key or ([inherited] if inherited else []),
        allowed_origins=allowed_origins,
        root_path=root_path,
        chat_template=chat_template,
        chat_template_kwargs=default_chat_template_kwargs,
        tool_call_parser=tool_call_parser or None,
        reasoning_parser=reasoning_parser or None,
        use_generation_config=generation_config != "vllm",
        sampling_overrides=override_generation_config,
        max_store_bytes=parse_bytes("--max-store-bytes", max_store_bytes),
        max_buffered_tokens=max_buffered_tokens,
        max_queue_length=max_queue_length,
        max_stream_delay=max_stream_delay,
        keep_alive_interval=keep_alive_interval,
        log_stats_interval=log_stats_interval,
    )
    options["enable_lora"] = options["enable_lora"] or bool(lora_modules)
    if (options["kv_role"] or options["kv_transfer_config"]) and not options["kv_secret"]:
        options["kv_secret"] = _default_kv_secret(settings.api_keys)
    service = Service(
        options=EngineOptions.from_keywords(options),
        settings=settings,
        max_body_bytes=parse_bytes("--max-body-bytes", max_body_bytes) if max_body_bytes else None,
        logs_requests=not (disable_log_requests or disable_uvicorn_access_log),
        logs_rates=not disable_log_stats,
    )
    follow_if_asked(model, service.options)

    from ..server.http.listener import Listener, ListenerSettings

    listening = ListenerSettings(
        host=host,
        port=port,
        shutdown_timeout=shutdown_timeout,
        log_level=uvicorn_log_level,
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
    )
    logs = flags.logs(requests=service.logs_requests, rates=service.logs_rates)
    with logs, Listener(listening) as listener, contextlib.ExitStack() as resources:
        if not (settings.api_keys or listener.is_loopback):
            _log.warning("Anyone who can reach %s may use the model. Set --api-key.", host)
        with listener.loading(root_path):
            if service.options.data_parallel_size > 1:
                from .replicas import open_replicas

                app = open_replicas(service, listening, resources)
            else:
                app, _ = service.open(resources)
        listener.serve(app)
