"""The parts of the Python front ends, `LLM` and `AsyncLLM`, under vLLM's names."""
