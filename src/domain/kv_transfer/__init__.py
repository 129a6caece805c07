"""Disaggregation: which servers may pair, and which bytes go where."""
