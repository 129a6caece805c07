"""The HTTP server. Importing this package or its `settings` loads no web library."""
