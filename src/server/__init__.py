"""The OpenAI-compatible server. Importing this package or its `settings` loads no web library."""
