"""Finding a layer's router and experts in a checkpoint, in either way that they are stored."""

from collections.abc import Callable, Iterator

from ...domain.model.experts import ExpertsSpec
from ...domain.model.quantization.schemes import Scheme
from ...ports import Router, Weight
from .encodings.stored import StoredLayer
from .layers import read_layer
from .tensors import TensorReader


def stored_router(mlp: str, spec: ExpertsSpec, tensors: TensorReader) -> Router:
    weight = tensors.read(f"{mlp}.gate.weight", (spec.count, spec.width)).float()
    if not spec.sigmoid:
        return Router(weight)
    bias = tensors.read(f"{mlp}.gate.e_score_correction_bias", (spec.count,))
    return Router(weight, bias.float())


def stored_experts(
    mlp: str, spec: ExpertsSpec, tensors: TensorReader, scheme_of: Callable[[str], Scheme | None]
) -> Iterator[list[tuple[Weight, Scheme | None]]]:
    """Each one's gate, up and down. transformers can also save floats stacked, as it holds them."""
    experts, wide, narrow = f"{mlp}.experts", (spec.inner, spec.width), (spec.width, spec.inner)
    shapes, stacks = {"gate": wide, "up": wide, "down": narrow}, {}
    if f"{experts}.gate_up_proj" in tensors.names:
        pairs = tensors.read(f"{experts}.gate_up_proj", (spec.count, 2 * spec.inner, spec.width))
        downs = tensors.read(f"{experts}.down_proj", (spec.count, *narrow))
        stacks = dict(zip(shapes, (*pairs.chunk(2, 1), downs), strict=True))

    def layer(index: int, part: str) -> tuple[Weight, Scheme | None]:
        name, (outputs, inputs) = f"{experts}.{index}.{part}_proj", shapes[part]
        scheme = scheme_of(name)
        if stacks:
            return Weight(values=stacks[part][index]), scheme
        stored = StoredLayer(tensors, name, outputs, inputs, slice(0, outputs))
        return read_layer(stored, scheme), scheme

    for index in range(spec.count):
        yield [layer(index, part) for part in shapes]
