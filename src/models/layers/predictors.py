"""The layers after a model's last, which predict tokens further ahead."""

from ..config import Config
from ..graph.builder import Scope

_MOST_PREDICTORS = 16


def skip_predictors(model: Scope, config: Config) -> None:
    """Decoding does not need them."""
    count = min(config.count("num_nextn_predict_layers", 0, low=0), _MOST_PREDICTORS)
    for layer in model.layers(config.depth + count)[config.depth :]:
        layer.skip()
