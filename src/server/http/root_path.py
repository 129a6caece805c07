"""Serving under a prefix, whether or not the proxy in front strips it."""

from starlette.types import ASGIApp, Receive, Scope, Send


class StripRootPath:
    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._prefix = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        await self._app(scope, receive, send)
