"""Model files, and the terminal."""
