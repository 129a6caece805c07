"""Adapters that watch or steer the logits on their way to the sampling op."""

import attrs

from hexinfer.adapters.cpu_x86 import hexinfer_adapter


class LogitHook:
    ports_version = 1

    def __init__(self, adapter=None):
        self._adapter = adapter or hexinfer_adapter()
        self.platform, self.probe = self._adapter.platform, self._adapter.probe

    def open(self, settings):
        kernels = self._adapter.open(settings)
        self._sample = kernels.sample
        return attrs.evolve(kernels, sample=self)

    def bind(self, logits, *arguments, **keywords):
        self._logits, self._command = logits, self._sample.bind(logits, *arguments, **keywords)
        return self

    def run(self, shape):
        self.visit(self._logits[: shape.samples])
        self._command.run(shape)


class LogitRecorder(LogitHook):
    def __init__(self, adapter=None):
        super().__init__(adapter)
        self.rows = []

    def visit(self, logits):
        self.rows += logits.clone()


class Ventriloquist(LogitHook):
    """Makes the model say `script`, a token a step, wherever that token is allowed."""

    def __init__(self):
        super().__init__()
        self.script = []

    def visit(self, logits):
        if len(logits) and self.script:
            logits[:, self.script.pop(0)] = 1000
