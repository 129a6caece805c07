"""The step loop and its front ends. It is handed its ports by `hexinfer.wiring`."""

from .core import Engine, EngineStats
from .requests import Prompt, Request
from .streaming import AsyncEngine
from .transfer import KVTransfer

__all__ = ["AsyncEngine", "Engine", "EngineStats", "KVTransfer", "Prompt", "Request"]
