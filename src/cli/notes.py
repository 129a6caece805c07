"""The engine's warnings, on standard error."""

import logging


def show_notes(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"note: {prefix}%(message)s"))
    logging.getLogger("hexinfer").addHandler(handler)
