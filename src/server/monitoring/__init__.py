"""What an operator sees: metrics, and lines in the log. None of it quotes a request."""
