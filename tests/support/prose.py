"""Some 3,000 tokens of English prose, written by a model for this project."""

from pathlib import Path

PROSE = (Path(__file__).parents[1] / "data" / "prose.txt").read_text()
