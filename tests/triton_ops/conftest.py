"""`scripts/test-triton` brings triton. This folder must not be named triton: it would shadow it."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
