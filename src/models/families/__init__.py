"""A file for each family. Every `@family` in this folder is found by its `model_type`."""
