import numpy as np

from hexinfer.models.rope.trigonometry import cosine_and_sine


def test_our_sines_are_exact_to_float32_at_a_million_positions():
    angles = np.random.default_rng(0).uniform(0, 1 << 20, 50_000).astype(np.float32).astype(float)
    cosines, sines = cosine_and_sine(angles)
    assert np.abs(cosines - np.cos(angles)).max() < 1e-9
    assert np.abs(sines - np.sin(angles)).max() < 1e-9
