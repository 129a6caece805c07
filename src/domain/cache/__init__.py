"""The KV cache's formats, and who holds its blocks."""
