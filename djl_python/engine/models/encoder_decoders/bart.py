"""BART: the first transformer's layers, with a LayerNorm after each branch. Whisper has it before."""

from collections.abc import Iterator
from dataclasses import replace

from djl_python.engine.errors import Unsupported
from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Branch, CrossAttention, Decoder, Layer, Part
from djl_python.engine.weights.linear import Linear, linear
from djl_python.engine.weights.tensors import Weight

_UNUSED_POSITIONS = 2


def layers(config: Config, side: str, norms_first: bool) -> Iterator[Layer]:
    """`side` is "encoder" or "decoder"."""
    config.assume("num_hidden_layers", config.size(f"{side}_layers"))
    config.assume("num_attention_heads", config.size(f"{side}_attention_heads"))

    def branch(norm_name: str, part: Part) -> tuple[Layer, ...]:
        norm = parts.layer_norm(config, f"{norm_name}_layer_norm")
        return (Branch(norm, (part,)),) if norms_first else (Branch(None, (part,)), norm)

    for at in (f"{side}.layers.{index}" for index in config.layers):
        own = parts.attention(config, f"{at}.self_attn", has_bias=True, out="out_proj", is_causal=side == "decoder")
        yield from branch(f"{at}.self_attn", own)
        if own.is_causal:
            other = parts.attention(config, f"{at}.encoder_attn", has_bias=True, out="out_proj")
            queries, kv = (Linear(each, other.qkv.inputs) for each in (other.qkv.modules[:1], other.qkv.modules[1:]))
            yield from branch(f"{at}.encoder_attn", CrossAttention(queries, kv, other.out, own))
        mlp = parts.mlp(
            config, at, config.size(f"{side}_ffn_dim"), up=("fc1",), down="fc2", is_gated=False, has_bias=True
        )
        yield from branch(f"{at}.final", mlp)


def describe(config: Config) -> Decoder:
    width, context = config.hidden_size, config.size("max_position_embeddings")
    shared, head = (linear(name, width, config.size("vocab_size")) for name in ("shared", "lm_head"))
    scale = width**0.5 if config.get("scale_embedding") else 1.0

    def stack(side: str) -> Decoder:
        body = parts.layer_norm(config, f"{side}.layernorm_embedding"), *layers(config, side, norms_first=False)
        positions = linear(f"{side}.embed_positions", width, context, is_exact=True)
        return Decoder(shared, body, shared, True, context, embedding_scale=scale, positions=positions)

    return replace(stack("decoder"), head=head, encoder=stack("encoder"))


def _adjust(tensors: dict[str, Weight]) -> None:
    if (bias := tensors.pop("final_logits_bias", None)) and bias.floats().any():
        raise Unsupported("the kernels do not cover a final_logits_bias")
    for name in tensors.keys() & {"encoder.embed_positions.weight", "decoder.embed_positions.weight"}:
        tensors[name] = tensors[name].rows(_UNUSED_POSITIONS, tensors[name].shape[0] - _UNUSED_POSITIONS)


DEFAULTS = {"layer_norm_epsilon": 1e-5, "hidden_act": "gelu"}
ALIASES = {"d_model": "hidden_size", "activation_function": "hidden_act"}
FIXED = {"is_encoder_decoder": True, "tie_word_embeddings": True}
HARMLESS = "encoder_layerdrop decoder_layerdrop"
FAMILIES = {
    "bart": Family(
        describe,
        DEFAULTS | {"max_position_embeddings": 1024},
        aliases=ALIASES,
        fixed=FIXED,
        # transformers reads none of those from `add_bias_logits` on.
        harmless=f"""{HARMLESS} force_bos_token_to_be_generated add_bias_logits add_final_layer_norm normalize_before
            normalize_embedding static_position_embeddings extra_pos_embeddings replacing_rate student_decoder_layers
            student_encoder_layers""",
        renames={r"^(en|de)coder\.embed_tokens\.": "shared."},
        adjust=_adjust,
    )
}
