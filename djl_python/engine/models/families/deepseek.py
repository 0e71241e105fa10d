"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and grouped experts beside shared ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Experts, Fusion, LatentAttention, Layer, Norm
from djl_python.engine.models.rotary import pairs_to_halves, read_rope, rope_options, scaling_of, yarn_boost
from djl_python.engine.weights.linear import Linear, Module, linear

_LATENT_EPSILON = 1e-6  # whatever the config says for the other norms


def _attention(config: Config, module: str) -> LatentAttention:
    plain, rotated, value_size, rank = map(
        config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank")
    )
    heads, hidden, has_bias = config.heads, config.hidden_size, bool(config.get("attention_bias"))
    options, scale = rope_options(config), (plain + rotated) ** -0.5
    if scaling_of(options) != "default" and options.get("mscale_all_dim"):
        scale *= yarn_boost(options["factor"], options["mscale_all_dim"]) ** 2

    def rotating(name: str, count: int, before: int, inputs: int, has_bias: bool = False) -> Linear:
        """Of `count` runs, each with the rotated entries last."""
        order = pairs_to_halves(count, before + rotated, slice(before, None)) if config["rope_interleave"] else None
        return Linear((Module(f"{module}.{name}", count * (before + rotated), has_bias, order),), inputs)

    def by_head(name: str, inputs: int, outputs: int, is_transposed: bool) -> Linear:
        modules = (Module(f"{module}.kv_b_proj.{{}}.{name}", outputs),)
        return Linear(modules, inputs, heads, is_transposed=is_transposed, is_exact=True)

    query_latent = None
    if query_rank := config.get("q_lora_rank"):
        norm = Norm(f"{module}.q_a_layernorm.weight", query_rank, _LATENT_EPSILON)
        query_latent = linear(f"{module}.q_a_proj", hidden, query_rank, has_bias), norm
    return LatentAttention(
        query_latent=query_latent,
        queries=rotating("q_b_proj" if query_rank else "q_proj", heads, plain, query_rank or hidden),
        latent=rotating("kv_a_proj_with_mqa", 1, rank, hidden, has_bias),
        latent_norm=Norm(f"{module}.kv_a_layernorm.weight", rank, _LATENT_EPSILON),
        expansion=f"{module}.kv_b_proj",
        keys=by_head("keys", plain, rank, is_transposed=True),
        values=by_head("values", rank, value_size, is_transposed=False),
        out=linear(f"{module}.o_proj", heads * value_size, hidden, has_bias),
        scale=scale,
        rope=read_rope(config, options, rotated),
    )


def _layer(config: Config, at: str, is_dense: bool) -> Iterable[Layer]:
    mixer, module, size = _attention(config, f"{at}self_attn"), f"{at}mlp", config.size("moe_intermediate_size")
    experts = Experts(parts.grouped_router(config, f"{module}.gate"), parts.expert_mlps(config, module, size))
    shared = parts.mlp(config, f"{module}.shared_experts", size * config.size("n_shared_experts"))
    return parts.pre_norm(config, at, mixer, *([parts.mlp(config, module)] if is_dense else [experts, shared]))


def _describe(config: Config, is_dense: Callable[[int], bool]) -> Decoder:
    if config.kv_heads != config.heads:
        raise config.refusal("num_key_value_heads")
    return parts.decoder(config, lambda index, at: _layer(config, at, is_dense(index)))


def mtp_head(config: Config, model: Decoder) -> Decoder:
    """It is stored as one more layer."""
    at, width = f"layers.{len(config.layers)}.", config.hidden_size
    of_embedding, of_state, last = (
        parts.rms_norm(config, at + name) for name in ("enorm", "hnorm", "shared_head.norm")
    )
    fusion = Fusion(of_embedding, of_state, linear(f"{at}eh_proj", 2 * width, width))
    return replace(model, layers=(*_layer(config, at, False), last), fusion=fusion)


def deepseek_v3(config: Config) -> Decoder:
    return _describe(config, lambda index: bool(index < config["first_k_dense_replace"]))


def glm4_moe_lite(config: Config) -> Decoder:
    types = config.get("mlp_layer_types")
    return _describe(config, lambda index: types[index] != "sparse" if types else index == 0)


_DEFAULTS = {"norm_topk_prob": True, "rope_interleave": True, "n_shared_experts": 1}
_DEEPSEEK = Family(
    deepseek_v3,
    _DEFAULTS | {"rms_norm_eps": 1e-6, "q_lora_rank": 1536},
    aliases={"n_routed_experts": "num_experts", "num_local_experts": "num_experts"},
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    harmless="""head_dim qk_head_dim intermediate_size ep_size aux_loss_alpha seq_aux num_nextn_predict_layers
        num_mtp_layers""",
    mtp_head=mtp_head,
)
FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": replace(
        _DEEPSEEK,
        describe=glm4_moe_lite,
        defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "q_lora_rank": 768},
        fixed={**_DEEPSEEK.fixed, "first_k_dense_replace": 1},
    ),
}
