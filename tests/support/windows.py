"""A tiny model with five windows to each global layer, and the least cache that it runs in."""

from unittest import mock

import pytest

from hexinfer import EngineOptions
from hexinfer.domain.cache.groups import group_layers
from hexinfer.wiring import plan_model

from .models import oracle_logprobs, save_tiny_model

WINDOW = 12
FIVE_TO_ONE = ["sliding_attention"] * 3 + ["full_attention"] + ["sliding_attention"] * 2


def save_windowed_model(folder):
    shape = {"num_hidden_layers": 6, "head_dim": 24, "sliding_window": WINDOW}
    return save_tiny_model(folder, "ministral", layer_types=FIVE_TO_ONE, **shape)


def keeping_every_block():
    """In engines that start meanwhile, the kernels apply the windows and nothing is freed."""

    def as_global(specs, windows, **settings):
        return group_layers(specs, [None] * len(windows), **settings)

    return mock.patch("hexinfer.domain.planning.planner.group_layers", as_global)


def one_context(model, **options):
    plan = plan_model(model, EngineOptions(**options))
    return sum(kind.bytes_per_sequence for kind in plan.kv_kinds)


def assert_scores_follow_transformers(model, prompt_ids, answer):
    expected = oracle_logprobs(model, [*prompt_ids, *answer.token_ids])[len(prompt_ids) - 1 : -1]
    for step, row in zip(answer.logprobs, expected, strict=True):
        found, wanted = [each.logprob for each in step.values()], row[list(step)].tolist()
        assert found == pytest.approx(wanted, abs=1e-4), (found, wanted)
