"""Where a sequence can be taken up again, when some layers do not keep their whole history."""

from collections.abc import Collection, Sequence

SNAPSHOT_INTERVAL = 512
"""An edit costs fewer than this many tokens before it, as long as the snapshots last."""
WAYPOINT_SPACING = 64
# The tokens that open a message. A next turn may leave out some of an answer's, such as <think>.
_OPENING = 8
_FARTHER = 4
_TRANSFER_MARGIN = 128


def window_start(position: int, window: int | None) -> int:
    """The first position that a token at `position` sees."""
    return 0 if window is None else max(0, position + 1 - window)


def message_ends(
    tokens: Sequence[int], end_ids: Collection[int], special_ids: Collection[int]
) -> tuple[int, ...]:
    """Before each end token. Where a template writes none, each role opens with a special one."""
    marks = end_ids if any(token in end_ids for token in tokens[_OPENING:]) else special_ids
    later = range(_OPENING, len(tokens))  # the first tokens open the first message
    return tuple(at for at in later if tokens[at] in marks and tokens[at - 1] not in marks)


def resume_points(
    prompt: int, shared: int, reach: int | None, ends: Sequence[int] = ()
) -> list[int]:
    """The positions in a prompt whose state is worth keeping once the sequence has passed them.

    A next turn, or another answer, starts at the prompt's end. Another question about the same
    document starts somewhat before it, so the points thin out from there: `reach` tokens back, and
    then four times as far each time. And where one prompt parted from the `shared` tokens that
    were cached, another will. Another conversation shares the first message, and a turn that
    rewrites the answer keeps all but its opening.
    """
    near = (end for end in ends[-1:] if prompt - end <= WAYPOINT_SPACING)
    before_answer = min((max(0, prompt - 1 - _OPENING), *near))
    points = [shared, *ends[:1], before_answer, prompt - 1]
    back = reach or prompt
    while back < prompt:
        points.append(prompt - 1 - back)
        back *= _FARTHER
    return points


def waypoints(ends: Sequence[int]) -> list[int]:
    """Less likely positions, kept while there is room, as are the multiples of an interval.

    A window needs none: every block that it passes stays cached. A state has to be asked for.
    """
    points = [0]
    for end in ends:
        if end - points[-1] >= WAYPOINT_SPACING:
            points.append(end)
    return points[1:]


def state_transfer_end(prompt: int, block_size: int) -> int:
    """A state is sent from the last block boundary, where the receiver can keep it as a snapshot.

    Its other answers to the prompt start from that. Part of the wire format.
    """
    return (prompt - 1) // block_size * block_size


def transfer_margin(window: int) -> int:
    """Sent before a window, so that the receiver's last block boundary has its window too."""
    return min(window, _TRANSFER_MARGIN)


def transfer_start(end: int, window: int | None) -> int:
    """The first position that a layer sends of those before `end`. Part of the wire format."""
    return 0 if window is None else window_start(end, window + transfer_margin(window))
