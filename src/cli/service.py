"""What `serve` puts behind a port: one engine and its routes."""

import contextlib
import sys
from typing import TYPE_CHECKING

import attrs

from ..adapters.io.progress import terminal_progress
from ..domain import EngineOptions
from ..engine import Engine
from ..ports import Progress
from ..server.settings import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, ServerSettings
from ..wiring import build_any_engine

if TYPE_CHECKING:
    from starlette.types import ASGIApp


@attrs.frozen(kw_only=True)
class Service:
    options: EngineOptions
    settings: ServerSettings
    max_body_bytes: int | None
    """None leaves it to the model."""
    logs_requests: bool
    logs_rates: bool

    def open(
        self, resources: contextlib.ExitStack, progress: Progress = terminal_progress
    ) -> "tuple[ASGIApp, int]":
        """The application, and the largest body that it takes."""
        from ..server.app import build_app, driven

        built = build_any_engine(
            self.settings.model, self.options, loras=self.settings.lora_modules, progress=progress
        )
        engine = driven(built)
        resources.callback(engine.close)
        usual = MAX_BODY_BYTES_WITH_IMAGES if built.plan.model.vision else MAX_BODY_BYTES
        most = usual if self.max_body_bytes is None else self.max_body_bytes
        app = build_app(engine, attrs.evolve(self.settings, max_body_bytes=most))
        transfer = built.kv_transfer if isinstance(built, Engine) else None
        if self.options.kv_role == "prefill" and transfer:
            print(f"Sending KV from {transfer.address}", file=sys.stderr)
        return app, most
