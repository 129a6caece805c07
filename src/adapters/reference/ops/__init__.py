"""The whole table of ops, in torch: a file for each, under the op's name."""
