"""The Triton ops: a file for each, under the op's name."""
