"""From a draft's plan and files to its proposer. It lives on the first rank alone."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.errors import HexinferError, naming_draft
from ...domain.planning.plan import Plan
from ...domain.planning.sharding import Sharding
from ...domain.speculation.config import MTP
from ...models.graph.graph import Graph
from ...models.graph.model import Model
from ...models.graph.speculator import OWN_ROWS, OWN_STATES, TARGET_ROWS, tapped, target_table
from ...models.loading.tensors import TensorReader
from ...models.loading.weights import WeightLoader
from ...models.speculators.loading import HeadLoader
from ...models.speculators.speculator import Speculator
from ...ports import Checkpoint, ModelSource, PackedWeight, Tokenizer
from ..runner.bound_model import BoundModel
from ..runner.loading import Startup, checked_step, load_model, memory_refusal
from .draft_model import DraftModelProposer
from .head import HeadProposer
from .network import NetworkProposer
from .vocabulary import check_same_tokens

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(eq=False)
class DraftFiles:
    speculator: Speculator
    source: ModelSource
    checkpoint: Callable[[], Checkpoint]


class DraftLoader:
    """Make it before the target is loaded, and load the target from its `startup`."""

    def __init__(self, files: DraftFiles, startup: Startup, tokenizer: Tokenizer | None) -> None:
        speculator, plan = files.speculator, startup.plan
        assert plan.draft
        self._speculator, self._tokenizer = speculator, tokenizer
        if not speculator.reads:
            check_same_tokens(files.source.tokenizer(), tokenizer, plan.draft.model, plan.model)
        self._checkpoint = files.checkpoint()
        if speculator.spec.method == MTP and plan.options.load_format != "dummy":
            self._check_stored(plan.draft)
        with memory_refusal(lambda: plan):
            self._states = {state: _table(startup) for state in dict.fromkeys(speculator.reads)}
        architecture = copy.copy(startup.architecture)
        architecture.graph = tapped(architecture.graph, self._states)
        self.startup = attrs.evolve(startup, architecture=architecture)

    def load(self, target: Plan, bound: BoundModel) -> tuple[NetworkProposer, Plan]:
        """With the target's plan, which now says whether the draft's graphs were kept."""
        with memory_refusal(lambda: target), naming_draft():
            proposer = self._load(target, bound)
        return proposer, attrs.evolve(target, draft=proposer.plan)

    def _load(self, target: Plan, bound: BoundModel) -> NetworkProposer:
        plan, runtime = target.draft, self.startup.runtime
        assert plan
        if self._speculator.reads:
            return self._load_head(target, plan, bound.model)
        architecture = copy.copy(self.startup.architecture)
        architecture.graph = self._speculator.graph
        own = attrs.evolve(
            self.startup,
            architecture=architecture,
            plan=plan,
            checkpoint=lambda: self._checkpoint,
            ranks=None,
        )
        model = load_model(own, runtime)[0]
        draft = BoundModel(model, runtime, plan, self._tokenizer, plan.memory.blocks)
        return DraftModelProposer(target, draft, *checked_step(draft, plan))

    def _load_head(self, target: Plan, plan: Plan, loaded: Model) -> HeadProposer:
        speculator, runtime, own = self._speculator, self.startup.runtime, _table(self.startup)
        assert speculator.passes_on
        tensors = _reader(self._checkpoint, speculator.graph, plan)
        whole = loaded.ends if target.ranks == 1 else None
        ends = functools.cache(lambda: whole or self._ends(target))
        model = Model(
            tapped(speculator.graph, {speculator.passes_on: own}),
            HeadLoader(tensors, runtime, plan, speculator.spec, ends),
        )
        if speculator.spec.method != MTP:
            tensors.report_unused(plan.model.architecture, (), warn=True)
        sources = runtime.device.mirror(2, plan.limits.tokens, DType.INT32)
        given = {TARGET_ROWS: sources.tensor[0], OWN_ROWS: sources.tensor[1], OWN_STATES: own}
        given |= {target_table(n): self._states[each] for n, each in enumerate(speculator.reads)}
        head = BoundModel(model, runtime, plan, self._tokenizer, plan.memory.blocks, given=given)
        # The check runs each step twice, so it must not read what the first run wrote.
        sources.host[1] = plan.limits.tokens
        sources.upload()
        return HeadProposer(target, head, *checked_step(head, plan), sources)

    def _ends(self, target: Plan) -> tuple[Tensor | PackedWeight, PackedWeight]:
        """The target's table and head once more, since its ranks have only parts of them."""
        whole = attrs.evolve(target, model=target.whole_model, sharding=Sharding())
        tensors = _reader(self.startup.checkpoint(), self.startup.architecture.graph, whole)
        weights = WeightLoader(tensors, self.startup.runtime, whole)
        return weights.embedding(whole.model.embedding), weights.head()

    def _check_stored(self, plan: Plan) -> None:
        first = plan.model.linears[0].name
        names = _reader(self._checkpoint, self._speculator.graph, plan).names
        if not any(name.startswith(f"{first}.") for name in names):
            raise HexinferError(
                f"The checkpoint has no {first}: it was saved without its MTP layer, or as GGUF. "
                "Use the original, or --speculative-config ngram."
            )


def _table(startup: Startup) -> Tensor:
    """For a step's hidden states, and then a row of zeros."""
    plan = startup.plan
    shape = (plan.limits.tokens + 1, plan.model.hidden_size)
    return startup.runtime.device.zeros(shape, plan.activation_dtype)


def _reader(checkpoint: Checkpoint, graph: Graph, plan: Plan) -> TensorReader:
    return TensorReader(checkpoint, plan.dtype, graph.renames, graph.unused)
