"""The families with LayerNorm and an MLP that has no gate: GPT-2, GPT-NeoX, BLOOM and MPT."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Attention, Branch, Decoder, Layer, Mlp
from djl_python.engine.models.rotary import read_rope
from djl_python.engine.weights.linear import linear


def _mlp(config: Config, module: str, up: str, down: str, has_bias: bool = True) -> Mlp:
    size = config.size("intermediate_size", 4 * config.hidden_size)
    return parts.mlp(config, module, size, up=(up,), down=down, is_gated=False, has_bias=has_bias)


def _attention_by_head(config: Config, module: str, **fields: Any) -> Attention:
    """Its one projection is `[head, (q, k, v), entry]`."""
    mixer = parts.attention(config, module, fused="query_key_value", out="dense", **fields)
    order = parts.ungroup(config.heads, *[config.head_size] * 3)
    return parts.with_modules(mixer, mixer.qkv.modules[0]._replace(order=order))


def gpt2(config: Config) -> Decoder:
    transposed = partial(replace, is_transposed=True)

    def layer(index: int, at: str) -> Iterator[Layer]:
        scale = config.head_size**-0.5 if config["scale_attn_weights"] else 1
        scale /= index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        mixer = parts.attention(config, f"{at}attn", has_bias=True, fused="c_attn", out="c_proj", scale=scale)
        mlp = _mlp(config, f"{at}mlp", "c_fc", "c_proj")
        mixer = replace(mixer, qkv=transposed(mixer.qkv), out=transposed(mixer.out))
        mlp = replace(mlp, up=transposed(mlp.up), down=transposed(mlp.down))
        yield Branch(parts.layer_norm(config, f"{at}ln_1"), (mixer,))
        yield Branch(parts.layer_norm(config, f"{at}ln_2"), (mlp,))

    positions = linear("wpe", config.hidden_size, config.size("max_position_embeddings"), is_exact=True)
    return parts.decoder(
        config, layer, parts.layer_norm(config, "ln_f"), stack="h", embedding="wte", positions=positions
    )


def _pre_norm(config: Config, at: str, mixer: Attention) -> tuple[Branch, Branch]:
    mlp = _mlp(config, f"{at}mlp", "dense_h_to_4h", "dense_4h_to_h")
    return (
        Branch(parts.layer_norm(config, f"{at}input_layernorm"), (mixer,)),
        Branch(parts.layer_norm(config, f"{at}post_attention_layernorm"), (mlp,)),
    )


def gpt_neox(config: Config) -> Decoder:
    rope = read_rope(config, may_be_partial=True)

    def layer(index: int, at: str) -> Iterable[Layer]:
        mixer = _attention_by_head(config, f"{at}attention", has_bias=config["attention_bias"], rope=rope)
        branches = _pre_norm(config, at, mixer)
        return [Branch(None, branches)] if config["use_parallel_residual"] else branches

    return parts.decoder(config, layer, parts.layer_norm(config, "final_layer_norm"), embedding="embed_in")


def bloom(config: Config) -> Decoder:
    def layer(index: int, at: str) -> Iterable[Layer]:
        slopes = parts.alibi_slopes(config.heads)
        return _pre_norm(config, at, _attention_by_head(config, f"{at}self_attention", has_bias=True, slopes=slopes))

    first, last = (parts.layer_norm(config, name) for name in ("word_embeddings_layernorm", "ln_f"))
    return parts.decoder(config, layer, last, first=[first], stack="h", embedding="word_embeddings")


def mpt(config: Config) -> Decoder:
    own = config.get("attn_config") or {}
    usual = {"attn_type": "multihead_attention", "alibi": True, "alibi_bias_max": 8, "prefix_lm": False, "qk_ln": False}
    changed = {key: value for key, value in own.items() if usual.get(key) != value}
    known = "softmax_scale", "clip_qkv", "attn_pdrop", "attn_impl", "attn_uses_sequence_id"
    config.inside("attn_config", changed, known)
    fields: dict[str, Any] = {
        "scale": own.get("softmax_scale"),
        "clip": own.get("clip_qkv"),
        "slopes": parts.alibi_slopes(config.heads),
    }
    norm = partial(parts.layer_norm, config, has_bias=False)

    def layer(index: int, at: str) -> Iterator[Layer]:
        yield Branch(
            norm(f"{at}norm_1"), (parts.attention(config, f"{at}attn", fused="Wqkv", out="out_proj", **fields),)
        )
        yield Branch(norm(f"{at}norm_2"), (_mlp(config, f"{at}ffn", "up_proj", "down_proj", has_bias=False),))

    return parts.decoder(config, layer, norm("norm_f"), stack="blocks", embedding="wte")


_DEFAULTS = {"max_position_embeddings": 2048, "layer_norm_epsilon": 1e-5, "hidden_act": "gelu"}
_TIED = _DEFAULTS | {"tie_word_embeddings": True}
_SIZES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
FAMILIES = {
    "gpt2": Family(
        gpt2,
        _TIED | {"max_position_embeddings": 1024, "hidden_act": "gelu_new", "scale_attn_weights": True},
        aliases=_SIZES
        | {"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_positions": "max_position_embeddings"}
        | {"activation_function": "hidden_act"},
        harmless="""n_ctx reorder_and_upcast_attn summary_activation summary_proj_to_labels summary_type
            summary_use_proj""",
        module="transformer",
    ),
    "gpt_neox": Family(
        gpt_neox,
        _DEFAULTS | {"partial_rotary_factor": 0.25, "attention_bias": True, "use_parallel_residual": True},
        aliases={"layer_norm_eps": "layer_norm_epsilon", "rotary_pct": "partial_rotary_factor"}
        | {"rotary_emb_base": "rope_theta"},
        module="gpt_neox",
        renames={r"^embed_out\.": "lm_head."},
    ),
    "bloom": Family(
        bloom,
        _TIED | {"max_position_embeddings": 8192, "hidden_act": "gelu_pytorch_tanh"},  # it states no context
        aliases=_SIZES | {"n_embed": "hidden_size", "seq_length": "max_position_embeddings"},
        fixed={"apply_residual_connection_post_layernorm": False, "slow_but_exact": False},
        harmless="""attention_softmax_in_fp32 bias_dropout_fusion masked_softmax_fusion offset_alibi skip_bias_add
            skip_bias_add_qkv""",
        module="transformer",
    ),
    "mpt": Family(
        mpt,
        _TIED,
        aliases={"d_model": "hidden_size", "n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"}
        | {"max_seq_len": "max_position_embeddings"},
        fixed={"expansion_ratio": 4, "no_bias": True, "norm_type": "low_precision_layernorm"},
        harmless="learned_pos_emb embedding_fraction verbose",  # ALiBi takes the place of learned positions
        module="transformer",
    ),
}
