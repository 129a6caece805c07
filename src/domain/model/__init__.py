"""What planning knows about a model, all of it derived from its `config.json`."""
