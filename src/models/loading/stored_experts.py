"""Finding a layer's router and experts in a checkpoint, in either way that they are stored."""

import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from ...domain.model.experts import ExpertsSpec
from ...domain.model.quantization.schemes import Scheme
from ...domain.model.spec import LinearSpec, Split
from ...ports import ExpertsOp, OpName, Router, Weight
from .encodings.stored import StoredLayer
from .layers import as_floats, map_rows, read_layer
from .tensors import TensorReader


@attrs.frozen(kw_only=True)
class ExpertNames:
    """Within the module that holds a mixture, as published checkpoints spell them."""

    router: str = "gate"
    bias: str | None = "gate.e_score_correction_bias"
    """Only a sigmoid router has one."""
    gains: str = "router.scale"
    scales: str = "router.per_expert_scale"
    """Only the router of experts with GELU has these two."""
    expert: str = "experts.{}"
    layers: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@attrs.frozen
class StoredExperts:
    module: str
    spec: ExpertsSpec
    names: ExpertNames
    split: bool = False
    """Whether ranks share out the experts, or their inner channels."""

    @property
    def has_bias(self) -> bool:
        return self.spec.sigmoid and self.names.bias is not None

    @property
    def op(self) -> OpName[ExpertsOp]:
        return OpName[ExpertsOp](self.spec.op)

    def layers(self, index: int) -> list[LinearSpec]:
        """One expert's gate, if it has one, up and down."""
        expert = f"{self.module}.{self.names.expert.format(index)}"
        wide, narrow = (self.spec.inner, self.spec.width), (self.spec.width, self.spec.inner)
        bias, idle = self.spec.biased, index >= self.spec.chosen
        *names, down = (f"{expert}.{name}" for name in self.names.layers[self.spec.relu2 :])

        def layer(name: str, shape: tuple[int, int]) -> LinearSpec:
            split = Split(inputs=name == down, expert=down, place=(index, self.spec.count))
            return LinearSpec(
                name, *shape, bias=bias, split=split if self.split else None, idle=idle
            )

        return [*(layer(name, wide) for name in names), layer(down, narrow)]

    def router(self, tensors: TensorReader, scheme_of: Callable[[str], Scheme | None]) -> Router:
        """Some checkpoints quantise it too, and it is then decoded."""
        module, count = self._module_in(tensors), self.spec.count
        name = f"{module}.{self.names.router}"
        stored = StoredLayer(tensors, name, count, self.spec.width, slice(0, count))
        weight = as_floats(read_layer(stored, scheme_of(name))).float()
        if self.spec.scaled_router:
            gains = tensors.read(f"{module}.{self.names.gains}", (self.spec.width,)).float()
            scales = tensors.read(f"{module}.{self.names.scales}", (count,)).float()
            return Router(weight, gains=gains / math.sqrt(self.spec.width), scales=scales)
        if not self.has_bias:
            return Router(weight)
        return Router(weight, tensors.read(f"{module}.{self.names.bias}", (count,)).float())

    def experts(
        self, tensors: TensorReader, scheme_of: Callable[[str], Scheme | None]
    ) -> Iterator[list[tuple[Weight, Scheme | None]]]:
        """Each held one's layers. transformers can also save floats stacked, as it holds them."""
        stack = self._stack_in(tensors)
        count, width, inner, stacks = self.spec.count, self.spec.width, self.spec.inner, []
        if f"{stack}.gate_up_proj" in tensors.names:
            pairs = tensors.read(f"{stack}.gate_up_proj", (count, 2 * inner, width))
            stacks = [*pairs.chunk(2, 1), tensors.read(f"{stack}.down_proj", (count, width, inner))]
        elif self.spec.relu2 and f"{stack}.up_proj" in tensors.names:
            shapes = {"up_proj": (count, inner, width), "down_proj": (count, width, inner)}
            stacks = [tensors.read(f"{stack}.{name}", shape) for name, shape in shapes.items()]

        def read(index: int, part: int, layer: LinearSpec) -> tuple[Weight, Scheme | None]:
            scheme = scheme_of(layer.name)
            if stacks:
                return Weight(values=stacks[part][index]), scheme
            rows = slice(0, layer.outputs)
            stored = StoredLayer(tensors, layer.name, layer.outputs, layer.inputs, rows)
            weight = read_layer(stored, scheme)
            if layer.bias:
                bias = tensors.read(f"{layer.name}.bias", (layer.outputs,))
                weight = attrs.evolve(weight, bias=bias.float())
            return weight, scheme

        for index in self.spec.held:
            yield [read(index, *each) for each in enumerate(self.layers(index))]

    def _stack_in(self, tensors: TensorReader) -> str:
        return f"{self._module_in(tensors)}.{self.names.expert.removesuffix('.{}')}"

    def _module_in(self, tensors: TensorReader) -> str:
        """transformers holds every family's mixture as `mlp`, and can save it so."""
        held = f"{self.module.rpartition('.')[0]}.mlp"
        return held if f"{held}.{self.names.router}.weight" in tensors.names else self.module


def inner_share(layers: Sequence[Weight], run: range) -> tuple[Weight, ...]:
    """An expert of just these inner channels. The first run alone keeps down's bias."""
    *wide, down = layers
    columns, groups, bias = slice(run.start, run.stop), down.groups, down.bias
    # Where down's columns are reordered, the rows that feed them take that order instead.
    rows = columns if groups is None or groups.order is None else groups.order[columns].long()
    down = attrs.evolve(
        down,
        values=down.values[:, columns],
        groups=groups and groups.of_columns(run),
        bias=bias.new_zeros(len(bias)) if bias is not None and run.start else bias,
    )
    return (*(map_rows(layer, lambda each: each[rows]) for layer in wide), down)
