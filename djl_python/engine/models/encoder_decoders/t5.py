"""T5, Flan-T5 and mT5: RMS norms, no biases, and a learned bias for each distance in place of positions."""

from collections.abc import Iterator

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import (
    Attention,
    Branch,
    CrossAttention,
    Decoder,
    Layer,
    RelativeBias,
    Rescale,
)
from djl_python.engine.weights.linear import Linear, Module, linear
from djl_python.engine.weights.tensors import Weight

_USUAL_CONTEXT = 4096  # nothing in the model limits it


def describe(config: Config) -> Decoder:
    width, heads, size = config.hidden_size, config.heads, config.head_size
    gated, _, name = config["feed_forward_proj"].rpartition("-")
    config.assume(
        "hidden_act", config.get("dense_act_fn") or ("gelu_new" if (gated, name) == ("gated", "gelu") else name)
    )
    buckets = config.size("relative_attention_num_buckets"), config.size("relative_attention_max_distance")

    def products(module: str, names: str) -> Linear:
        return Linear(tuple(Module(f"{module}.{name}", heads * size) for name in names), width)

    def stack(side: str) -> Iterator[Layer]:
        bias = RelativeBias(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", *buckets)
        for index in config.layers:
            at, is_causal = f"{side}.block.{index}.layer.", side == "decoder"
            qkv, out = products(f"{at}0.SelfAttention", "qkv"), linear(f"{at}0.SelfAttention.o", heads * size, width)
            own = Attention(qkv, out, heads, heads, size, 1.0, is_causal=is_causal, relative_bias=bias)
            yield Branch(parts.rms_norm(config, f"{at}0.layer_norm"), (own,))
            if is_causal:
                module = f"{at}1.EncDecAttention"
                out = linear(f"{module}.o", heads * size, width)
                cross = CrossAttention(products(module, "q"), products(module, "kv"), out, own)
                yield Branch(parts.rms_norm(config, f"{at}1.layer_norm"), (cross,))
            at, up = f"{at}{1 + is_causal}.", ("wi_0", "wi_1") if gated else ("wi",)
            mlp = parts.mlp(config, f"{at}DenseReluDense", up=up, down="wo", is_gated=bool(gated))
            yield Branch(parts.rms_norm(config, f"{at}layer_norm"), (mlp,))
        yield parts.rms_norm(config, f"{side}.final_layer_norm")

    shared, head = (linear(name, width, config.size("vocab_size")) for name in ("shared", "lm_head"))
    context, ties = config.options.max_model_len or _USUAL_CONTEXT, config.get("tie_word_embeddings") is not False
    encoder = Decoder(shared, tuple(stack("encoder")), shared, True, context)
    config.assume("num_hidden_layers", config.size("num_decoder_layers", len(config.layers)))
    scale = Rescale(width**-0.5 if config.get("scale_decoder_outputs", ties) else 1.0)
    return Decoder(shared, (*stack("decoder"), scale), head, ties, context, encoder=encoder)


def _drop_unused_bias(tensors: dict[str, Weight]) -> None:
    tensors.pop("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", None)


_DEFAULTS = {"rms_norm_eps": 1e-6, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}
_ALIASES = {"d_model": "hidden_size", "d_ff": "intermediate_size", "d_kv": "head_dim"}
_ALIASES |= {
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "layer_norm_epsilon": "rms_norm_eps",
}
_OWN_DEFAULTS: dict[str, dict[str, object]] = {
    "t5": {"feed_forward_proj": "relu"},
    "mt5": {"feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False},
}
FAMILIES = {
    kind: Family(
        describe,
        _DEFAULTS | own,
        aliases=_ALIASES,
        fixed={"is_encoder_decoder": True},
        harmless="n_positions dropout_rate initializer_factor is_gated_act",
        renames={r"^(en|de)coder\.embed_tokens\.": "shared."},
        adjust=_drop_unused_bias,
    )
    for kind, own in _OWN_DEFAULTS.items()
}
