"""A file for each op: its Protocol, and the checks that its `bind` owes the caller."""
