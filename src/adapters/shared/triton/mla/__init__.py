"""Latent attention, dense and sparse."""
