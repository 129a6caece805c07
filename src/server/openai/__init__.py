"""OpenAI's routes, as translations to and from the engine's requests."""
