"""Serving the page's files. They hold nothing of the model's, so they need no key."""

import hashlib
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).with_name("static")
# Not `mimetypes`: a system's table may call a script plain text, which browsers refuse to run.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}


class PageFiles:
    """Reads them all at the start, so that no path from a request reaches the file system."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, root_path
        self._files = {
            f"/page/{path.relative_to(_FOLDER).as_posix()}": (path.read_bytes(), media_type)
            for path in _FOLDER.rglob("*")
            if (media_type := _MEDIA_TYPES.get(path.suffix))
        }
        self._files["/"] = self._files.pop("/page/index.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reads = scope["type"] == "http" and scope["method"] in ("GET", "HEAD")
        await ((reads and self._response(scope)) or self._app)(scope, receive, send)

    def _response(self, scope: Scope) -> Response | None:
        if scope["path"] not in self._files:
            # The page's addresses are relative, so its own must end in a slash.
            bare_root = self._root_path and scope["path"] == self._root_path
            return RedirectResponse(f"{self._root_path}/") if bare_root else None
        content, media_type = self._files[scope["path"]]
        headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
        if Headers(scope=scope).get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=media_type)
