"""Which layout the KV cache takes. No platform overrides the user."""

from collections.abc import Mapping

from ..checks import one_of
from ..decision import Decision
from ..dtypes import Layout
from ..errors import HexinferError
from ..platform.declaration import AttentionBackendSpec

_VARIABLES = ("HEXINFER_KV_CACHE_LAYOUT", "VLLM_KV_CACHE_LAYOUT")


def choose_layout(
    backend: AttentionBackendSpec,
    requested: str | None,
    environment: Mapping[str, str],
    connector_prefers: Layout | None = None,
) -> Decision[Layout]:
    sources = {"--kv-cache-layout": requested} | {
        name: environment.get(name) for name in _VARIABLES
    }
    for source, spelling in sources.items():
        if not spelling:
            continue
        layout = Layout(one_of(source, spelling, Layout))
        if layout not in backend.layouts:
            raise HexinferError(
                f"{source} asks for {layout}, and the {backend.name} backend has only "
                f"{', '.join(backend.layouts)}. Run with --kv-cache-layout {backend.layouts[0]}."
            )
        return Decision(layout, f"set by {source}")
    if connector_prefers is None:
        return Decision(backend.layouts[0], f"the {backend.name} backend prefers it")
    if connector_prefers in backend.layouts:
        return Decision(connector_prefers, "the KV connector prefers it")
    reason = f"the KV connector prefers {connector_prefers}, which the {backend.name} backend lacks"
    return Decision(backend.layouts[0], reason, (f"The layout is {backend.layouts[0]}: {reason}.",))
