"""A prompt's images: the tokens that hold their places, and what follows from those."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from ...domain.cache.keys import CacheKey
from ...domain.chat.images import IMAGE_MARK
from ...domain.checks import brief
from ...domain.dtypes import DType
from ...domain.errors import RequestError
from ...domain.model.vision import Bidirectional
from ...domain.planning.plan import Plan
from ...domain.requests.context import ContextLengthError
from ...models.vision.vision import Grid, Indices, Vision
from ...ports import Tokenizer
from ...ports.images import ImageFile, OpenImage, Size


class Image(NamedTuple):
    file: ImageFile
    size: Size
    grids: Sequence[Grid]

    @property
    def tokens(self) -> int:
        return sum(grid.tokens for grid in self.grids)


@attrs.frozen(eq=False)
class PromptImages:
    images: Sequence[Image]
    places: Sequence[Indices]
    """For each image, the positions of its embeddings in the prompt."""
    spans: Sequence[tuple[int, int]]
    """Those that are bidirectional."""
    positions: Indices | None
    """With M-RoPE, [3, prompt tokens + 1]. The last is that of the answer's first token."""

    def cache_keys(self, ids: Sequence[int]) -> tuple[CacheKey, ...]:
        """An image's first token goes by its digest, and the rest are found through that."""
        keys: list[CacheKey] = list(ids)
        for image, places in zip(self.images, self.places, strict=True):
            keys[places[0]] = b"image" + image.file.digest
        return tuple(keys)


def given_images(data: object) -> Sequence[object]:
    """Those in a prompt's `multi_modal_data`."""
    if data is not None and not (isinstance(data, Mapping) and set(data) <= {"image"}):
        raise RequestError(f'multi_modal_data must be {{"image": ...}}, not {brief(data)}.')
    images = data.get("image") if data else None
    return () if images is None else images if isinstance(images, list | tuple) else [images]


def no_images() -> RequestError:
    return RequestError(
        "This model reads only text. Images need a vision model, with its preprocessor_config.json "
        "or its --mmproj file, and no --language-model-only."
    )


@attrs.frozen
class ImageReader:
    """All of it is safe on any thread."""

    _vision: Vision
    _open: OpenImage
    _tokenizer: Tokenizer
    _plan: Plan

    def read(self, given: Sequence[object]) -> list[Image]:
        """No image is decoded until all are within the limits.

        Their pixels are not kept, since a queue of requests would hold far more than their files.
        """
        options, context = self._plan.options, self._plan.max_model_len
        if len(given) > options.max_images:
            raise RequestError(
                f"The prompt has {len(given)} images, and the limit is {options.max_images}. Send "
                "fewer, or raise --limit-mm-per-prompt."
            )
        images: list[Image] = []
        for file in [self._open(each) for each in given]:
            size = file.decode().size
            images.append(Image(file, size, self._vision.grids(size)))
            if (tokens := sum(image.tokens for image in images)) >= context:
                cure = "Send fewer, or raise --max-model-len if the model allows."
                raise ContextLengthError(
                    context, tokens, f"The images take {tokens} or more. {cure}"
                )
        tokens = sum({image.file.digest: image.tokens for image in images}.values())
        if (needed := tokens * self._vision.text_width * DType.FLOAT32.size) > (
            options.encoder_cache_bytes
        ):
            raise RequestError(
                "The images' embeddings do not fit the encoder cache. Send fewer, or run with "
                f"--encoder-cache-bytes {needed}."
            )
        return images

    def marked(self, text: str, count: int) -> str:
        """With a marker for each image that no chat template has written one for."""
        return text.replace(IMAGE_MARK, self._vision.marker(self._spell), count)

    def expand_text(self, text: str, images: Sequence[Image]) -> str:
        first, *rest = self.marked(text, len(images)).split(self._spell(self._vision.placeholder))
        self._check_count(len(rest), images)
        pieces = zip(map(self._expansion, images), rest, strict=True)
        return first + "".join(expansion + after for expansion, after in pieces)

    def expand_ids(self, ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        placeholder, expansions = self._vision.placeholder, map(self._expansion, images)
        self._check_count(ids.count(placeholder), images)
        encode = self._tokenizer.encode
        runs = (
            encode(next(expansions), add_special_tokens=False) if token == placeholder else [token]
            for token in ids
        )
        return [token for run in runs for token in run]

    def place(self, ids: Sequence[int], images: Sequence[Image]) -> PromptImages:
        """In the expanded prompt."""
        vision, grids = self._vision, [grid for image in images for grid in image.grids]
        places = np.flatnonzero(np.array(ids) == vision.image_token)
        ends = np.cumsum([image.tokens for image in images])
        if len(places) != ends[-1]:
            raise RequestError(
                f"The images need {ends[-1]} of {self._spell(vision.image_token)}, and the prompt "
                f"comes to {len(places)}. Take it out of the text, or use the model's tokenizer."
            )
        starts = places[np.cumsum([0, *(grid.tokens for grid in grids[:-1])])].tolist()
        tiles = list(zip(starts, grids, strict=True))
        spans = [(start, start + grid.tokens) for start, grid in tiles]
        return PromptImages(
            images,
            np.split(places, ends[:-1]),
            () if vision.bidirectional is Bidirectional.NONE else spans,
            _positions(len(ids), tiles) if vision.rope_axes else None,
        )

    def _check_count(self, count: int, images: Sequence[Image]) -> None:
        if count != len(images):
            raise RequestError(
                f"The prompt has {count} of {self._vision.marker(self._spell)}, and needs one for "
                f"each of its {len(images)} images. In a chat, the template writes them."
            )

    def _expansion(self, image: Image) -> str:
        return self._vision.expansion(image.size, self._spell)

    def _spell(self, token: int) -> str:
        if not (text := self._tokenizer.decode([token])):
            raise RequestError(f"The tokenizer lacks the image token {token}. Use the model's own.")
        return text


def _positions(length: int, tiles: Sequence[tuple[int, Grid]]) -> Indices:
    """A tile's tokens count from its corner, and the text goes on after its longer side."""
    positions = np.tile(np.arange(length + 1), (3, 1))
    for start, grid in tiles:
        end = start + grid.tokens
        positions[:, start:end] = positions[0, start] + np.indices((1, *grid)).reshape(3, -1)
        positions[:, end:] -= grid.tokens - max(grid)
    return positions
