"""A `forward` runs once, on symbolic values, and leaves a list of nodes.

A few passes derive the rest from it: the split over ranks, the fusions, the buffers, and the sizes
that the plan reads. Each node that is left loads its own weights and binds its own commands.
"""
