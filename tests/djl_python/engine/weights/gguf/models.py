"""Each family's tiny model, with rows that are whole blocks, and with only such options as GGUF has keys for."""

import functools

import transformers

from tests.djl_python.engine.families import FAMILIES, FULL, LINEAR, SLIDING, randomize_all, tiny_config
from tests.djl_python.engine.models import rope

_SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "global_head_dim": 32, "n_inner": 160}
_SIZES |= dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "qk_nope_head_dim", "linear_value_head_dim"), 32)
_SIZES |= dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size", "moe_latent_size"), 64)
_SIZES |= {"moe_shared_expert_intermediate_size": 64, "query_pre_attn_scalar": 16, "linear_key_head_dim": 32}
_SIZES |= {"v_head_dim": 16, "mamba_head_dim": 16, "mamba_d_state": 16, "ssm_state_size": 16}
_YARN = {"factor": 8.0, "original_max_position_embeddings": 128}
_LONG = {"short_factor": [1.0] * 6, "long_factor": [1.0, 2, 3, 5, 8, 9], "partial_rotary_factor": 0.75}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_CHANGES = {
    "llama": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_YARN),
    "mistral": {"tie_word_embeddings": True},
    "smollm3": _NO_WINDOW | {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "gemma3_text": {"layer_types": [SLIDING] * 5 + [FULL], "num_hidden_layers": 6},
    "olmo3": {"layer_types": [SLIDING] * 3 + [FULL], "num_hidden_layers": 4},
    "phi3": {"sliding_window": None, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 32}
    | rope("longrope", **_LONG),
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt_neox-serial": {"attention_bias": True},
    "mpt": {"attn_config": {"clip_qkv": 1.5}},
    "qwen2_moe": _NO_WINDOW,
    "qwen3_moe": {"mlp_only_layers": []},
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 6},
    "gpt_oss": {"swiglu_limit": 7.0} | rope("yarn", truncate=True, **_YARN),
    "lfm2": {"conv_bias": False, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {"mamba_proj_bias": False, "layer_types": [LINEAR, FULL], "mamba_n_groups": 1},
    "nemotron_h": {"time_step_limit": None, "hybrid_override_pattern": "M*-M"},
    "nemotron_h-latent": {"mlp_bias": False},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    **{name: {"final_logit_softcapping": 30.0} for name in ("gemma4_text-experts", "gemma4_unified_text")},
    **{name: {"head_dim": 24} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    "deepseek_v3": {"q_lora_rank": 32} | rope("yarn", mscale=0.8, mscale_all_dim=0.8, **_YARN),
    "glm4_moe_lite": {"rope_interleave": True, "q_lora_rank": 32},
}


@functools.cache
def tiny_model(name):
    own = {"hidden_size": 1, "intermediate_size": 1} | FAMILIES[name]
    sizes = {key: size for key, size in _SIZES.items() if own.get(key) is not None}
    no_window = {"sliding_window": None} if name in ("mistral", "mixtral") else {}
    config = tiny_config(name, **sizes | _CHANGES.get(name, {}))
    config.update(no_window)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return randomize_all(model).eval()
