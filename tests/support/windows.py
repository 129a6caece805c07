"""A tiny model with five windows to each global layer, and the least cache that it runs in."""

from hexinfer import EngineOptions
from hexinfer.wiring import plan_model

from .models import save_tiny_model

WINDOW = 12
FIVE_TO_ONE = ["sliding_attention"] * 3 + ["full_attention"] + ["sliding_attention"] * 2


def save_windowed_model(folder):
    shape = {"num_hidden_layers": 6, "head_dim": 24, "sliding_window": WINDOW}
    return save_tiny_model(folder, "ministral", layer_types=FIVE_TO_ONE, **shape)


def one_context(model, **options):
    plan = plan_model(model, EngineOptions(**options))
    return sum(kind.bytes_per_sequence for kind in plan.kv_kinds)
