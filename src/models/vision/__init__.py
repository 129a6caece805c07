"""A file for each family's vision encoder, and what they share."""
