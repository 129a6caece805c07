"""The step loop and its front ends. It is handed its ports by `hexinfer.wiring`."""

from .async_engine import AsyncEngine
from .core import Engine, EngineStats
from .kv_transfer.transfer import KVTransfer
from .requests.reader import Prompt, Request

__all__ = ["AsyncEngine", "Engine", "EngineStats", "KVTransfer", "Prompt", "Request"]
