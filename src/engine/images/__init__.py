"""Images in prompts: their tokens, and their encoding between steps."""
