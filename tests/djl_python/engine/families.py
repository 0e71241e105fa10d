"""A tiny random model of each family on the kernels, with odd shapes and windows shorter than the prompts."""

import functools

import torch
import transformers

from tests.djl_python.engine.models import TINY, rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIZES = TINY | {"max_position_embeddings": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_YARN = {"factor": 8.0, "original_max_position_embeddings": 128}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5}
_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 37}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 21}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 35}
_DELTA_NET = {"layer_types": [LINEAR, FULL, LINEAR], "num_hidden_layers": 3, "head_dim": 24}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 10, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_value_head_dim": 37}
_MAMBA = {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 14, "mamba_chunk_size": 16, "mamba_proj_bias": True}
_GROUPS = _EXPERTS | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_LATENT = _GROUPS | {"kv_lora_rank": 19, "qk_nope_head_dim": 13, "qk_rope_head_dim": 6, "v_head_dim": 11}
_LATENT |= {"num_key_value_heads": 6}
_GEMMA4 = {"head_dim": 12, "global_head_dim": 24, "sliding_window": 37, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": [SLIDING, FULL] * 2}
_NEMOTRON = _GROUPS | {"mamba_num_heads": 4, "mamba_head_dim": 9, "n_groups": 2, "ssm_state_size": 14, "head_dim": 12}
_NEMOTRON |= {"chunk_size": 16, "moe_shared_expert_intermediate_size": 35, "num_hidden_layers": None}
_OWN_HEADS = {"num_key_value_heads": None}

# By `model_type`, then a dash and the variant.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 37},
    "qwen2": {},
    "qwen3": {"head_dim": 24},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 37},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid-dense": _GRANITE
    | {"layer_types": [FULL] * 2, "num_local_experts": 0, "shared_intermediate_size": 35, "mamba_n_heads": 6}
    | {"position_embedding_type": "rope"},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA | {"layer_types": [SLIDING, FULL], "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "phi3": {"partial_rotary_factor": 0.6, "sliding_window": 37},
    "olmo2": {},
    "olmo3": {"layer_types": [SLIDING, FULL], "sliding_window": 37, "rope_scaling": {"rope_type": "yarn", **_YARN}},
    "ministral3": {"head_dim": 12} | rope("yarn", llama_4_scaling_beta=0.3, **_YARN),
    "glm4": {"head_dim": 12},
    "gpt2": _OWN_HEADS | {"intermediate_size": None, "n_inner": 101, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _OWN_HEADS | {"rotary_pct": 0.4},
    "gpt_neox-serial": _OWN_HEADS | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1},
    "bloom": _OWN_HEADS | {"intermediate_size": None},
    "mpt": _OWN_HEADS
    | {"intermediate_size": None, "max_position_embeddings": None, "max_seq_len": 1024}
    | {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.2}},
    "granitemoe": _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 5, "sliding_window": 37},
    "qwen2_moe": _QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": 37},
    "qwen3_moe": _EXPERTS | {"num_experts": 19, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": 7, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "gpt_oss": {"head_dim": 12, "num_local_experts": 7, "sliding_window": 37, "swiglu_limit": 2.0},
    "lfm2": {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3, "conv_bias": True, "block_multiple_of": 7},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", FULL], "num_dense_layers": 1, "num_experts": 7},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | {"intermediate_size": None},
    "granitemoehybrid": _GRANITE
    | _MAMBA
    | {"layer_types": [LINEAR, FULL], "num_local_experts": 5, "shared_intermediate_size": 35},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M*-ME", "time_step_limit": (0.2, 1.1)},
    "nemotron_h-latent": _NEMOTRON | {"hybrid_override_pattern": "ME*", "moe_latent_size": 23, "mlp_bias": True},
    "gemma4_text": _GEMMA4
    | {"hidden_size_per_layer_input": 9, "vocab_size_per_layer_input": 301, "final_logit_softcapping": 5.0}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text-experts": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 21},
    "gemma4_unified_text": _GEMMA4,
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 17, "first_k_dense_replace": 1}
    | rope("yarn", mscale=1.0, mscale_all_dim=0.8, **_YARN),
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False},
}
_NULL_MATTERS = {"q_lora_rank"}


def tiny_config(name, **more):
    settings = _SIZES | FAMILIES[name] | more
    given = {key: value for key, value in settings.items() if value is not None or key in _NULL_MATTERS}
    return transformers.AutoConfig.for_model(name.partition("-")[0], **given)


def randomize_all(model):
    """Buffers too, such as a router's biases."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_scale = tensor.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        mean = -2 if name.endswith("A_log") else float(is_scale)  # a state that fades slowly shows what it holds
        torch.nn.init.normal_(tensor, mean, std=0.2)
    return model


@functools.cache
def family_folder(name, root):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name))
    randomize_all(model).to(torch.bfloat16).save_pretrained(folder := root / f"tiny-{name}")
    return folder
