"""What each port promises, as tests."""
