"""Images in a conversation. While its messages are rearranged as text, each is a mark there."""

from collections.abc import Mapping, Sequence

from ..checks import brief
from ..errors import RequestError

IMAGE_MARK = "\ufdd0image\ufdd1"  # between two of Unicode's noncharacters

# As OpenAI's two APIs, vLLM and transformers spell them.
_KINDS = ("image_url", "input_image", "image_pil", "image")
_SOURCES = ("image_url", "image_pil", "image", "url", "path")


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def image_part(source: object) -> dict[str, object]:
    return {"type": "image", "image": source}


def image_sources(messages: Sequence[Mapping[str, object]]) -> list[object]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [_source(part) for part in parts if is_image_part(part)]


def prompt_with_images(text: str, messages: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """The prompt for a conversation that was rendered as `text`."""
    images = image_sources(messages)
    return {"prompt": text, **({"multi_modal_data": {"image": images}} if images else {})}


def joined_around_images(texts: Sequence[str], separator: str) -> str:
    """What stands beside an image is for the template to say."""
    pairs = zip((IMAGE_MARK, *texts), texts, strict=False)
    return "".join(pair[1] if IMAGE_MARK in pair else separator + pair[1] for pair in pairs)


def as_parts(text: str) -> list[dict[str, str]]:
    """Content with marks, as chat templates take it."""
    parts = []
    for piece in text.split(IMAGE_MARK):
        parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:] or [{"type": "text", "text": ""}]


def _source(part: Mapping[str, object]) -> object:
    source = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None:
        raise RequestError(f"An image part needs its image or a URL: {brief(part)}.")
    return source
