"""Speculative decoding: its settings, and what tells whether a draft token will pay."""
