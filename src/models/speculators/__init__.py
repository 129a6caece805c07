"""What drafts tokens for a target: a smaller model, or a head that reads its hidden states."""
