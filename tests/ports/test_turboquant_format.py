"""The constants of the format, and how much error they leave in keys."""

import hashlib
import math

import pytest
import torch

from hexinfer.adapters import cpu_portable
from hexinfer.domain import AttentionSpec, KVDType
from hexinfer.domain.cache.spec import CacheSpec
from hexinfer.domain.cache.turboquant import lloyd_max_levels, packed_planes
from hexinfer.ports.ops.turboquant import key_rotation
from hexinfer.testing.contracts.turboquant import key_error
from hexinfer.testing.oracles import turboquant as oracle
from support.turboquant import packed_rig


@pytest.mark.parametrize(
    ("preset", "slot"), [("k8v4", 196), ("4bit_nc", 134), ("k3v4_nc", 118), ("3bit_nc", 102)]
)
def test_a_slot_of_128_takes_the_documented_bytes(preset, slot):
    planes = packed_planes(AttentionSpec(1, 1, 128), KVDType(f"turboquant_{preset}"))
    assert CacheSpec(planes).bytes_per_token == slot


@pytest.mark.parametrize("bits", [3, 4])
def test_the_levels_have_lloyd_maxs_error_on_a_gaussian(bits):
    x = torch.linspace(-8, 8, 160_001, dtype=torch.float64)
    mass = (-(x**2) / 2).exp() / math.sqrt(2 * math.pi) * 1e-4
    nearest = (x[:, None] - x.new_tensor(lloyd_max_levels(bits))).abs().amin(1)
    assert float(mass @ nearest**2) == pytest.approx(oracle.LLOYD_MAX_ERROR[bits], abs=5e-5)


@pytest.mark.parametrize("size", [8, 24, 64, 80, 96, 128, 248, 256])
def test_the_rotation_is_orthonormal(size):
    rotation = key_rotation(size).double()
    assert (rotation @ rotation.T - torch.eye(size)).abs().max() < 3e-7


def test_the_rotation_is_the_one_that_other_servers_have():
    """Caches move between servers, so a change here needs a new version of the transfer format."""
    matrices = b"".join(key_rotation(size).numpy().tobytes() for size in (40, 64, 80, 96, 128, 256))
    assert hashlib.sha256(matrices).hexdigest()[:16] == "bd304cd8c9386712"


def gaussian(keys, channels):
    return keys


def loud_channels(keys, channels):
    return keys.scatter(1, channels, keys.gather(1, channels) * 20)


def offset_channels(keys, channels):
    return keys.scatter(1, channels, keys.gather(1, channels) + 20)


def nothing_but_outliers(keys, channels):
    """One round of signs and a Hadamard matrix fails on these."""
    return keys.scatter(1, channels, keys.gather(1, channels).sign() * 1000)


@pytest.mark.native
@pytest.mark.parametrize("size", [32, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("preset", ["turboquant_4bit_nc", "turboquant_3bit_nc"])
@pytest.mark.parametrize("shape", [gaussian, loud_channels, offset_channels, nothing_but_outliers])
def test_keys_stay_within_15_percent_of_lloyd_maxs_error(shape, preset, size):
    harness = packed_rig(cpu_portable.hexinfer_adapter(), preset)
    for outliers in (1, 2, 4):
        channels = harness.between(0, 1, 300, size).argsort(1)[:, :outliers]
        ratio = key_error(harness, shape(harness.normal(300, size), channels))
        print(f"{shape.__name__}, {preset}, size {size}, {outliers} channels: {ratio:.3f}")
        assert ratio <= 1.15
