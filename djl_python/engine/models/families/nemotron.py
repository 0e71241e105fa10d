"""Nemotron-H: each layer is one branch, of Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Callable, Iterator
from functools import partial

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, LINEAR, Config, Family
from djl_python.engine.models.description import Branch, Decoder, Experts, Layer, Mlp, Part
from djl_python.engine.weights.linear import linear

_TYPES = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _mlp(config: Config, module: str, size: int = 0) -> Mlp:
    return parts.mlp(config, module, size, up=("up_proj",), is_gated=False, has_bias=config.get("mlp_bias"))


def _experts(config: Config, module: str) -> tuple[Part, ...]:
    hidden, latent = config.hidden_size, None
    if (width := config.size("moe_latent_size", hidden)) and config.get("moe_latent_size"):
        projection = partial(linear, has_bias=bool(config.get("mlp_bias")))
        into = projection(f"{module}.fc1_latent_proj", hidden, width)
        latent = into, projection(f"{module}.fc2_latent_proj", width, hidden)
    size = config.size("moe_intermediate_size")
    stacks = parts.expert_mlps(config, module, size, up=("up_proj",), is_gated=False, width=width)
    shared = _mlp(config, f"{module}.shared_experts", config.size("moe_shared_expert_intermediate_size"))
    return Experts(parts.grouped_router(config, f"{module}.gate"), stacks, latent=latent), shared


def describe(config: Config) -> Decoder:
    pattern, listed = config.get("hybrid_override_pattern"), config.get("layer_types")
    config.assume("num_hidden_layers", len(listed or pattern))
    types = config.layer_types(lambda index: "" if listed else _TYPES[pattern[index]], _TYPES.values())
    builders: dict[str, Callable[[str], tuple[Part, ...]]] = {
        LINEAR: lambda module: (parts.mamba2(config, module, config.size("mamba_head_dim")),),
        FULL: lambda module: (parts.attention(config, module),),
        "mlp": lambda module: (_mlp(config, module),),
        "moe": partial(_experts, config),
    }

    def layer(index: int, at: str) -> Iterator[Layer]:
        yield Branch(parts.rms_norm(config, f"{at}norm"), builders[types[index]](f"{at}mixer"))

    return parts.decoder(config, layer, parts.rms_norm(config, "norm_f"), embedding="embeddings")


FAMILIES = {
    "nemotron_h": Family(
        describe,
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "hidden_act": "relu2", "mamba_conv_bias": True}
        | {"head_dim": 128, "num_key_value_heads": 8}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        aliases={"rms_norm_eps": "_rms_norm_eps", "layer_norm_epsilon": "rms_norm_eps", "mlp_hidden_act": "hidden_act"}
        | {"layers_block_type": "layer_types", "n_routed_experts": "num_experts", "mamba_num_heads": "mamba_n_heads"}
        | {"n_groups": "mamba_n_groups", "ssm_state_size": "mamba_d_state", "conv_kernel": "mamba_d_conv"}
        | {"mamba_proj_bias": "_mamba_proj_bias", "use_bias": "mamba_proj_bias", "use_conv_bias": "mamba_conv_bias"}
        | {"mamba_dt_limit": "time_step_limit"},
        fixed={"mamba_hidden_act": "silu", "attention_bias": False, "n_shared_experts": 1},
        # For training, for drafts, unused beside Mamba-2, or for a type of layer that a model may lack.
        harmless="""chunk_size expand use_mamba_kernels mamba_ssm_cache_dtype residual_in_fp32 rescale_prenorm_residual
            time_step_min time_step_max time_step_floor time_step_rank moe_shared_expert_overlap norm_eps
            num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern rope_theta partial_rotary_factor
            intermediate_size num_experts num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size
            n_group topk_group norm_topk_prob routed_scaling_factor""",
        renames={r"^embedding\.": "embeddings."},
    )
}
