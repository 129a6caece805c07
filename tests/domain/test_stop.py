import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer.domain.requests.stop import StopScanner


@pytest.mark.parametrize("include_stop", [False, True])
@settings(max_examples=300)
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_the_text_released_does_not_depend_on_how_it_arrives(pieces, stops, include_stop):
    whole = expected = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include_stop else end - max(map(len, ending))]

    scanner, released = StopScanner(stops, include_stop=include_stop), ""
    for piece in pieces:
        if scanner.matched is None:
            released += scanner.feed(piece)
    assert released + scanner.flush() == expected


def test_text_is_held_only_while_it_could_begin_a_stop_string():
    scanner = StopScanner(["END"])
    assert [scanner.feed(piece) for piece in ("an E", "N", "TRY")] == ["an ", "", "ENTRY"]
