"""What the ops that keep a state share."""
