"""From a prompt to a checked request, and from sampled tokens to its completions."""
