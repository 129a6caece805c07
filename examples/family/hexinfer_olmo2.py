"""OLMo 2: it norms what each block gives, and all of q and k at once."""

from hexinfer.models import Config, Scope, Value, activation, family, gated_mlp, qkv, read_rope


@family("olmo2", "Olmo2ForCausalLM", {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})
def olmo2(model: Scope, config: Config) -> Value:
    rope, act, eps = read_rope(config), activation(config), config.eps
    bias = config.flag("attention_bias", False)

    def attend(scope: Scope, x: Value) -> Value:
        q, k, v = qkv(scope, x, config, bias=bias)
        q, k = scope.rms_norm("q_norm", q, eps), scope.rms_norm("k_norm", k, eps)
        return scope.linear("o_proj", scope.attend(q, k, v, rope), x.width, bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        x += layer.rms_norm("post_attention_layernorm", attend(layer / "self_attn", x), eps)
        h = gated_mlp(layer / "mlp", x, config.intermediate_size, act)
        x += layer.rms_norm("post_feedforward_layernorm", h, eps)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)
