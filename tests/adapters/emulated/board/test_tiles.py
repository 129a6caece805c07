"""Each height of the int8 and the grouped tiles has the right bits here too."""

import pytest
from adapters.emulated.processor import BEST, INT8_ISAS
from adapters.native import test_grouped_tiles as grouped
from adapters.native import test_int8_tiles as int8


@pytest.mark.parametrize("isa", INT8_ISAS)
@pytest.mark.parametrize("inputs", [1, 17, 31, 33, 96, 4097])
def test_int8_sums_are_exact(isa, inputs):
    product = int8.whole_number_product(isa, 7, inputs, 33)
    for rows in range(1, 8):
        int8.assert_exact(*product, rows)


@pytest.mark.parametrize("isa", INT8_ISAS)
@pytest.mark.parametrize("name", grouped.FORMATS)
def test_grouped_products_have_the_portable_bits(isa, name):
    grouped.assert_portable_bits(isa, name, (1, 2, 7))


@pytest.mark.parametrize("form", grouped.AT_LOAD, ids=lambda form: f"{form.bits} bits")
def test_quantising_at_load_gives_the_portable_bits(form):
    grouped.test_quantising_at_load_gives_the_portable_bits(BEST, form)
