"""From a plan and opened ports to a running pooling engine."""

from ...domain.errors import HexinferError
from ...domain.planning.plan import Plan
from ...models.graph.encoder import Encoder
from ...models.loading.tensors import TensorReader
from ...models.loading.weights import WeightLoader
from ...models.pooling.architecture import PoolingArchitecture
from ...ports import Checkpoint, Progress, Runtime, Tokenizer
from .core import PoolingEngine


def start_pooling_engine(
    architecture: PoolingArchitecture,
    plan: Plan,
    runtime: Runtime,
    tokenizer: Tokenizer | None,
    checkpoint: Checkpoint,
    progress: Progress,
) -> PoolingEngine:
    import torch

    from .runner import PoolingRunner

    tensors = TensorReader(checkpoint, plan.dtype, architecture.renames, architecture.unused)
    total = sum(layer.outputs * layer.inputs for layer in plan.model.linears)
    try:
        with progress("Loading", total) as advance:
            encoder = Encoder(architecture.graph, WeightLoader(tensors, runtime, plan, advance))
        runner = PoolingRunner(encoder, runtime, plan)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise HexinferError(
            f"{plan.device.name} ran out of memory at start-up. Run with a shorter "
            "--max-model-len, or with --quantization w8a8."
        ) from error
    tensors.report_unused(plan.model.architecture, (), warn=True)
    return PoolingEngine(plan, runner, tokenizer)
