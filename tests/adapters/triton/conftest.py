"""`scripts/test-triton` brings triton. This folder must not be named triton: it would shadow it."""

from importlib.util import find_spec

from support.interpreter import patch_once_a_launch

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
patch_once_a_launch()
