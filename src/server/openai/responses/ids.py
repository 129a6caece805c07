"""An item's id has its response's, so the store needs no index of items."""

import uuid

_HEX_DIGITS = 32
RESPONSE_ID = rf"^resp_[0-9a-f]{{{_HEX_DIGITS}}}$"


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, place: int) -> str:
    return f"{prefix}_{response_id[-_HEX_DIGITS:]}{place:04x}"


def response_of(item: str) -> str:
    return f"resp_{item.partition('_')[2][:_HEX_DIGITS]}"
