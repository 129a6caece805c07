"""The contracts of latent attention, dense and sparse."""


class LatentContract:
    pass
