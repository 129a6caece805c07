"""Ports over torch.distributed. None of them touches its default process group."""
