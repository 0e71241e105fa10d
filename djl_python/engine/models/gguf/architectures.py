"""One row for each value of `general.architecture`."""

from collections.abc import Callable
from typing import NamedTuple

from djl_python.engine.models.gguf import configs, restoring
from djl_python.engine.models.gguf.metadata import Metadata
from djl_python.engine.models.gguf.names import Names, attention, experts, mlp, recurrence


class Architecture(NamedTuple):
    config: Callable[[Metadata], configs.Settings]
    names: Callable[[Metadata], Names]  # where they differ from Llama's
    restorers: tuple[restoring.Restorer, ...]


def _row(
    config: Callable[[Metadata], configs.Settings], names: Names | None = None, *restorers: restoring.Restorer
) -> Architecture:
    return Architecture(config, lambda _: names or {}, (*restorers, restoring.small_shapes))


def _granite_names(keys: Metadata) -> Names:
    names = experts("block_sparse_moe") | recurrence("mamba") | {"ffn_gate_inp": "block_sparse_moe.router"}
    for ending in ("", "_shexp") * configs.is_granite_hybrid(keys):
        names |= {f"ffn_up{ending}": "shared_mlp.input_linear", f"ffn_down{ending}": "shared_mlp.output_linear"}
    return names


def _gpt_names(stack: str, embedding: str, norms: tuple[str, str, str], *modules: str) -> Names:
    theirs = "attn_norm", "ffn_norm", "output_norm", "attn_qkv", "attn_output", "ffn_up", "ffn_down"
    return {"blk": stack, "token_embd": embedding, **dict(zip(theirs, (*norms, *modules), strict=True))}


def _neox_names(stack: str, embedding: str, final_norm: str, mixer: str) -> Names:
    modules = f"{mixer}.query_key_value", f"{mixer}.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    return _gpt_names(stack, embedding, ("input_layernorm", "post_attention_layernorm", final_norm), *modules)


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    **mlp("experts", "_exps"),
}
_FUSED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GLM4 = _FUSED | {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}
_GPT2 = _gpt_names("h", "wte", ("ln_1", "ln_2", "ln_f"), "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_MPT = _gpt_names(
    "blocks", "wte", ("norm_1", "norm_2", "norm_f"), "attn.Wqkv", "attn.out_proj", "ffn.up_proj", "ffn.down_proj"
)
_BLOOM = {
    **_neox_names("h", "word_embeddings", "ln_f", "self_attention"),
    "token_embd_norm": "word_embeddings_layernorm",
}
_LFM2 = {
    **dict.fromkeys(("token_embd_norm", "output_norm"), "embedding_norm"),
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")},
    **mlp("feed_forward", names=("w1", "w3", "w2")),
    **experts("feed_forward"),
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_DELTA_NET = recurrence("linear_attn") | {
    theirs: f"linear_attn.in_proj_{ours}"
    for theirs, ours in zip(
        ("ssm_in", "ssm_ba", "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"),
        ("qkvz", "ba", "qkv", "z", "b", "a"),
        strict=True,
    )
}
_NEMOTRON = {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **attention("mixer"),
    **recurrence("mixer"),
    **mlp("mixer"),
    **experts("mixer", "shared_experts"),
}
_DEEPSEEK = experts("mlp", "shared_experts") | {
    **{f"attn_{module}": f"self_attn.{module}_proj" for module in ("q_a", "q_b", "kv_b")},
    **{f"attn_{module}_norm": f"self_attn.{module}_layernorm" for module in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_GRANITE = _row(configs.granite, None, restoring.rotary_halves, restoring.shared_mlp)._replace(names=_granite_names)
_QWEN_HYBRID = _row(configs.qwen_hybrid, _DELTA_NET, restoring.norms_less_one, restoring.delta_net_inputs)

ARCHITECTURES = {
    "llama": _row(configs.llama, None, restoring.rotary_halves),
    "smollm3": _row(configs.smollm3, None, restoring.rotary_halves),
    "mistral3": _row(configs.mistral3, None, restoring.rotary_halves),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE),
    **dict.fromkeys(("qwen2", "qwen3", "qwen2moe", "qwen3moe"), _row(configs.qwen)),
    **dict.fromkeys(("qwen2vl", "qwen3vl", "qwen3vlmoe"), _row(configs.qwen_vl)),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _QWEN_HYBRID),
    "gemma2": _row(configs.gemma2, _GEMMA, restoring.norms_less_one),
    "gemma3": _row(configs.gemma3, _GEMMA, restoring.norms_less_one),
    "gemma4": _row(configs.gemma4, _GEMMA4),
    "olmo2": _row(configs.olmo),
    "olmoe": _row(configs.olmoe),
    "phi3": _row(configs.phi3, _FUSED),
    "glm4": _row(configs.glm4, _GLM4),
    "gpt2": _row(configs.gpt, {**_GPT2, "position_embd": "wpe"}, restoring.untransposed),
    "gptneox": _row(
        configs.gpt_neox, _neox_names("layers", "embed_in", "final_layer_norm", "attention"), restoring.qkv_by_head
    ),
    "bloom": _row(configs.gpt, _BLOOM, restoring.qkv_by_head),
    "mpt": _row(configs.mpt, _MPT),
    "gpt-oss": _row(configs.gpt_oss, {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}),
    **dict.fromkeys(("lfm2", "lfm2moe"), _row(configs.lfm2, _LFM2)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _row(configs.nemotron_h, _NEMOTRON)),
    "deepseek2": _row(configs.deepseek2, _DEEPSEEK, restoring.latent_heads),
}
