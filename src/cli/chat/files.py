"""The files that a chat reads and writes. A saved conversation has the chat page's form."""

import base64
import contextlib
import json
import mimetypes
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...domain import HexinferError
from ...ports import Message
from .conversation import Conversation, user_message

VERSION = 1
_MOST_BYTES = 256 << 20


def typed_path(text: str) -> Path:
    """As it is typed, or as a terminal quotes a file that is dropped on it."""
    if not text:
        raise HexinferError("Put a file's name after the command.")
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(text)) == 1 and not os.path.lexists(text):
            text = words[0]
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)


def save_conversation(conversation: Conversation, path: Path) -> None:
    """It replaces only another saved conversation, and only once the new one is whole."""
    saved = {"version": VERSION, "messages": conversation.with_system(conversation.messages)}
    text = json.dumps(saved, indent=2, ensure_ascii=False) + "\n"
    with _using(path):
        if path.exists():
            try:
                load_conversation(path)
            except HexinferError:
                raise HexinferError(f"{path} is some other file. Choose another name.") from None
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, "utf-8", errors="backslashreplace")
            draft.chmod(target.stat().st_mode if target.exists() else 0o600)
            draft.replace(target)


def load_conversation(path: Path) -> Conversation:
    try:
        saved = json.loads(_read(path))
    except UnicodeError:
        raise HexinferError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise HexinferError(f"{path} is not JSON ({error}). Give a file from /save.") from None
    match saved:
        case {"version": int(version)} if version > VERSION:
            raise HexinferError(f"{path} was written by a newer hexinfer. Upgrade to read it.")
        case {"version": 1, "messages": list(listed)}:
            messages = [_message(each, at, path) for at, each in enumerate(listed)]
            opens = messages and messages[0]["role"] == "system"
            return Conversation(str(messages.pop(0)["content"]) if opens else "", messages)
    raise HexinferError(f'{path} needs "version": {VERSION} and a list of "messages".')


def image_url(path: Path) -> str:
    """The engine goes by the bytes, whatever type is named here."""
    kind = mimetypes.guess_type(path)[0] or ""
    data = base64.b64encode(_read(path)).decode()
    return f"data:{kind if kind.startswith('image/') else 'image/png'};base64,{data}"


def _message(saved: object, at: int, path: Path) -> Message:
    refusal = HexinferError(
        f"{path}: message {at + 1} is not a user's or an assistant's text or image."
    )
    roles = ("user", "assistant") if at else ("user", "assistant", "system")
    if not isinstance(saved, dict) or saved.get("role") not in roles:
        raise refusal
    role, content, reasoning = saved["role"], saved.get("content"), saved.get("reasoning") or ""
    texts, images = [], []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match part:
            case {"type": "text", "text": str(text)} if isinstance(reasoning, str):
                texts.append(text)
            case {"image_url": {"url": str(url)}} if role == "user" and url.startswith("data:"):
                images.append(url)
            case _:
                raise refusal
    message = {**user_message("\n".join(texts), images), "role": role}
    return message | {"reasoning": reasoning} if reasoning else message


def _read(path: Path) -> bytes:
    with _using(path):
        if path.stat().st_size > _MOST_BYTES or not path.is_file():
            raise HexinferError(f"{path} must be a file of at most {_MOST_BYTES >> 20} MiB.")
        return path.read_bytes()


@contextlib.contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HexinferError(f"Cannot use {path}: {error.strerror}.") from None
