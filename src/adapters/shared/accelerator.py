"""What probing any GPU has in common."""

from collections.abc import Callable

import attrs

from ...domain.errors import one_line
from ...domain.platform.declaration import DeviceFacts


def with_free_memory(facts: DeviceFacts, query: Callable[[], int]) -> DeviceFacts:
    """Some drivers cannot say what is free. That is for the budget to handle, and no failure."""
    try:
        return attrs.evolve(facts, free_memory=query())
    except Exception as error:
        return attrs.evolve(facts, free_memory_error=one_line(error))
