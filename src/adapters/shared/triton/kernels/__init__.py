"""The device code.

Each kernel has a one-dimensional grid, and its leading arguments are the step's counts, which are
never specialised on. An index that the device reads cannot be refused without a wait, so one that
is out of range is clamped or skipped: it never reaches other memory.
"""
