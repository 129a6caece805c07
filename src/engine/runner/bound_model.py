"""A model bound to its cache and buffers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...domain.planning.plan import Plan
from ...models.graph.binding import Step
from ...models.graph.model import Model
from ...ports import Command, Device, Runtime, Tokenizer
from .cache import allocate_cache
from .lora_batch import LoraBatch
from .sampler import Sampler
from .step_inputs import StepInputs

if TYPE_CHECKING:
    from torch import Tensor


class BoundModel:
    """Allocates the cache and every buffer, and binds the commands of one step to them."""

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        plan: Plan,
        tokenizer: Tokenizer | None,
        blocks: int,
        *,
        given: Mapping[str, "Tensor"] | None = None,
        own_device: Device | None = None,
    ) -> None:
        """`own_device` is for a `runtime` whose device sends each upload to the other ranks."""
        self.model = model
        self.device = device = runtime.device
        # Drafts run as decode rows of their own, unless each needs the state after the last.
        as_decodes = plan.graphs and not plan.cache_groups.slot
        self.graph_rows = max(plan.limits.graph_buckets) if as_decodes else 0
        self.cache = allocate_cache(device, plan, blocks)
        self.inputs = StepInputs(device, plan, self.cache.pool)
        self.sampler = sampler = Sampler(runtime, plan, tokenizer, own_device or device)
        self.loras = loras = LoraBatch(device, plan, model.loras) if model.loras else None
        body, head, self.incoming, self.outgoing = model.bind(
            Step(
                plan=plan,
                runtime=runtime,
                tokens=self.inputs.tokens,
                batches=self.inputs.batches,
                rope_rows=self.inputs.rope_rows,
                axis_positions=self.inputs.axis_positions,
                cache_planes=self.cache.planes,
                states=self.inputs.states,
                lora_slots=loras.rows if loras else None,
                sample_rows=sampler.rows,
                logits=sampler.logits,
                put_embeddings=self.inputs.put_embeddings,
                given=given or {},
            )
        )
        self.head_commands: list[Command] = [*head]
        self.step_commands: list[Command] = [*body, *([] if self.outgoing else self.head_commands)]
        """In a pipeline, the head runs only once the step has come back."""
