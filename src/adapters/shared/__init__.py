"""What several hardware adapters are built from. None of it is a plugin."""
