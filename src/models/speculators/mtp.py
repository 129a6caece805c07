"""Multi-token prediction: a layer in the target's own checkpoint, which its family describes."""

import attrs

from ...domain.errors import HexinferError
from ...domain.planning.draft import DraftSpec
from ...domain.speculation.config import MTP
from ..architecture import Architecture
from ..graph.describe import describe
from ..graph.graph import trace
from ..graph.speculator import HiddenState
from .speculator import Speculator

_LAST = HiddenState(-1, normed=True)


def read_mtp(target: Architecture) -> Speculator:
    whole, predictor = target.spec, target.graph.predictor
    if predictor is None:
        raise HexinferError(
            f"This {whole.architecture} has no MTP layer that hexinfer runs, as DeepSeek V3, "
            "GLM-4-MoE and Qwen3.5 have. "
            'Give --speculative-config ngram, or a draft as {"model": NAME}.'
        )
    graph = attrs.evolve(trace(predictor), renames=target.graph.renames)
    model = describe(
        graph,
        architecture=f"{whole.architecture}'s MTP layer",
        dtype=whole.dtype,
        tied_embeddings=False,
        quantization=whole.quantization,
        fp8_cache=False,
    )
    spec = DraftSpec(method=MTP, model=model, states_read=1, own_embedding=False, own_head=False)
    return Speculator(spec=spec, graph=graph, reads=(_LAST,), passes_on=_LAST)
