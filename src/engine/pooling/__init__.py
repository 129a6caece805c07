"""The engine of models that embed or score whole texts."""
