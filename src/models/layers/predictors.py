"""Multi-token prediction (MTP): the layers after a model's last, which predict further ahead."""

from collections.abc import Callable

from ..config import Config
from ..graph.builder import Scope, Value
from ..graph.speculator import concat, or_own_state, target_states

_MOST_PREDICTORS = 16


def predictor_input(
    model: Scope, config: Config, scope: Scope, norms: tuple[str, str], *, offset: float = 0
) -> Value:
    """A token's embedding, beside the hidden state that it came from. Each has its norm."""
    tokens = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    [state] = target_states(tokens, 1, tokens.width)
    parts = zip(norms, (tokens, or_own_state(state)), strict=True)
    return concat([scope.rms_norm(name, x, config.eps, offset=offset) for name, x in parts])


def add_predictors(model: Scope, config: Config, block: Callable[[Scope, Value], Value]) -> None:
    """DeepSeek's and GLM's. The model needs none of them, and the first can draft its tokens."""
    count = min(config.count("num_nextn_predict_layers", 0, low=0), _MOST_PREDICTORS)
    for layer in model.layers(config.depth + count)[config.depth :]:
        layer.skip()

    def forward(model: Scope) -> Value:
        layer = model / "layers" / config.depth
        both = predictor_input(model, config, layer, ("enorm", "hnorm"))
        x = block(layer, layer.linear("eh_proj", both, config.hidden_size))
        return model.head(layer.rms_norm("shared_head.norm", x, config.eps), config.vocab_size)

    if count:
        model.predicts_with(forward)
