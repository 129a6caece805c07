"""Where a sequence can be taken up again, when some layers do not keep their whole history."""

from collections.abc import Sequence

SNAPSHOT_INTERVAL = 512
"""An edit costs fewer than this many tokens before it, as long as the snapshots last."""
WAYPOINT_SPACING = 64
# The tokens that open an answer, such as <think>, which a next turn may leave out.
_OPENING = 8
_FARTHER = 4
_TRANSFER_MARGIN = 128


def window_start(position: int, window: int | None) -> int:
    """The first position that a token at `position` sees."""
    return 0 if window is None else max(0, position + 1 - window)


def resume_points(
    prompt: int, shared: int, reach: int | None, message_ends: Sequence[int] = ()
) -> list[int]:
    """The positions in a prompt whose state is worth keeping once the sequence has passed them.

    A next turn, or another answer, starts at the prompt's end. Another question about the same
    document starts somewhat before it, so the points thin out from there: `reach` tokens back, and
    then four times as far each time. And where one prompt parted from the `shared` tokens that
    were cached, another will. Another conversation shares the first message, and a turn that
    rewrites the answer keeps the last.
    """
    points = [shared, *message_ends[:1], *message_ends[-1:], prompt - 1]
    back = reach or prompt
    while back < prompt:
        points.append(prompt - 1 - back)
        back *= _FARTHER
    return points


def waypoints(prompt: int, message_ends: Sequence[int]) -> list[int]:
    """Less likely positions, kept while there is room, as are the multiples of an interval.

    A window needs none: every block that it passes stays cached. A state has to be asked for.
    """
    points = [0]
    for end in message_ends:
        if end - points[-1] >= WAYPOINT_SPACING:
            points.append(end)
    return [*points[1:], max(0, prompt - 1 - _OPENING)]


def transfer_margin(window: int) -> int:
    """Sent before a window, so that the receiver's last block boundary has its window too."""
    return min(window, _TRANSFER_MARGIN)


def transfer_start(end: int, window: int | None) -> int:
    """The first position that a layer sends of those before `end`. Part of the wire format."""
    return 0 if window is None else window_start(end, window + transfer_margin(window))
