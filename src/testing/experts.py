"""The contract of the experts op."""


class ExpertsContract:
    pass
