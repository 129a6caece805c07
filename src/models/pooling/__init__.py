"""The families that embed or score a whole text, and generate nothing."""
