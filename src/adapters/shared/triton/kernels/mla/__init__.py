"""The kernels of latent attention, and of its indexer."""
