"""Grouped products have the portable kernels' bits here too."""

import pytest
from adapters.native import test_grouped_tiles as shared

from hexinfer.adapters.shared.native import usable_isas

BEST = usable_isas()[0]


@pytest.mark.parametrize("name", shared.FORMATS)
def test_every_tile_height_has_the_portable_bits(name, monkeypatch):
    monkeypatch.setattr(shared, "ROWS", (1, 2, 7))
    shared.test_a_batch_has_the_portable_bits(BEST, name)


@pytest.mark.parametrize("form", shared.AT_LOAD, ids=lambda form: f"{form.bits} bits")
def test_quantising_at_load_gives_the_portable_bits(form):
    shared.test_quantising_at_load_gives_the_portable_bits(BEST, form)
