"""How each linear layer is quantised, as a checkpoint or the options say."""
