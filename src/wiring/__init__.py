"""The composition root: discover an adapter, plan, and build. Only here do ports meet adapters."""

from .build import build_any_engine, build_engine, open_runtime, plan_model

__all__ = ["build_any_engine", "build_engine", "open_runtime", "plan_model"]
