"""Disaggregation: one engine's prefill serves another's decode."""
