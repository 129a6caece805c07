"""Adapters made for tests, from declarations and the reference ops."""

from collections.abc import Callable

import attrs

from hexinfer.domain import DeviceFacts, Platform
from hexinfer.domain.units import GIB
from hexinfer.ports import Kernels


@attrs.frozen
class FakeAdapter:
    platform: Platform
    kernels: Callable[[], Kernels] = Kernels
    facts: DeviceFacts = attrs.Factory(lambda: DeviceFacts(name="Fake", total_memory=8 * GIB))
    ports_version: int = 1

    def probe(self):
        return self.facts

    def open(self, settings):
        return self.kernels()
