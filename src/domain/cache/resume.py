"""Where a sequence can be taken up again, when some layers do not keep their whole history."""

_FARTHER = 4
_TRANSFER_MARGIN = 128


def window_start(position: int, window: int | None) -> int:
    """The first position that a token at `position` sees."""
    return 0 if window is None else max(0, position + 1 - window)


def resume_points(prompt: int, shared: int, reach: int) -> list[int]:
    """The positions in a prompt whose state is worth keeping once the sequence has passed them.

    A next turn, or another answer, starts at the prompt's end. Another question about the same
    document starts somewhat before it, so the points thin out from there: `reach` tokens back, and
    then four times as far each time. And where one prompt parted from the `shared` tokens that
    were cached, another will.
    """
    points, back = [shared, prompt - 1], reach
    while back < prompt:
        points.append(prompt - 1 - back)
        back *= _FARTHER
    return points


def transfer_margin(window: int) -> int:
    """Sent before a window, so that the receiver's last block boundary has its window too."""
    return min(window, _TRANSFER_MARGIN)


def transfer_start(end: int, window: int | None) -> int:
    """The first position that a layer sends of those before `end`. Part of the wire format."""
    return 0 if window is None else window_start(end, window + transfer_margin(window))
