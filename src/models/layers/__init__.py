"""What families are put together from: attention, MLPs and rotary positions."""
