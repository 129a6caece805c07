"""Images, from what a prompt gives to their pixels."""

from .sources import ImageOpener

__all__ = ["ImageOpener"]
