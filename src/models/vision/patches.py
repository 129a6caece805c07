"""A tile's pixels, as the tower's inputs."""

from decimal import Context, Decimal

import numpy as np

from ...ports.images import Pixels
from ..rope.trigonometry import cosine_and_sine
from .vision import PATCHES, POSITION_EMBEDDINGS, ROPE, Floats, Indices, Vision


def tile_inputs(vision: Vision, tile: Pixels, position_table: Floats) -> dict[str, Floats]:
    """The patches that become one token come together, so that merging them moves nothing."""
    side, merge = vision.patch_size, vision.merge
    width, height = (length // side for length in tile.size)
    places = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    rows, columns = places.swapaxes(2, 3).reshape(2, -1)
    pixels = np.asarray(tile)[: height * side, : width * side].reshape(height, side, width, -1)
    values = pixels[rows, :, columns].reshape(len(rows), -1, 3)
    patches = np.stack([vision.levels[:, at].take(values[..., at]) for at in range(3)], -1)
    inputs = {
        PATCHES: np.tile(patches.reshape(len(rows), -1), vision.frames),
        POSITION_EMBEDDINGS: vision.position_embeddings(position_table, rows, columns),
    }
    if vision.head_size:
        angles = vision.angles(rows, columns).astype(np.float64)
        inputs[ROPE] = np.concatenate(cosine_and_sine(angles), 1).astype(np.float32)
    return inputs


def axial_angles(theta: float, head_size: int, *axes: Indices) -> Floats:
    """Each of the two axes turns half of a head's pairs."""
    # A math library's last bits differ between processors.
    exponents = (Decimal(-4 * pair) / head_size for pair in range(head_size // 4))
    frequencies = np.array([Context().power(Decimal(theta), e) for e in exponents], np.float32)
    return np.concatenate([axis[:, None].astype(np.float32) * frequencies for axis in axes], 1)
