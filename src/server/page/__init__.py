"""The chat page: its files, and the two routes that it has beside the API."""
