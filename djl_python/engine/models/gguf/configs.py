"""From each architecture's keys to its family's `config.json`."""

import math
from typing import Any

from djl_python.engine.models.config import FULL, LINEAR, SLIDING
from djl_python.engine.models.gguf.metadata import Metadata

Settings = dict[str, Any]


def head_size(keys: Metadata) -> int:
    heads = keys.size("attention.head_count")
    size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    return keys.width(heads, size) // heads


def usual(keys: Metadata, model_type: str, size: int = 0) -> Settings:
    """What nearly every family reads."""
    heads, size = keys.size("attention.head_count"), size or head_size(keys)
    epsilon = keys.get("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon", 1e-5))
    config = {
        "model_type": model_type,
        "vocab_size": keys.tensor("token_embd.weight").shape[0],
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": epsilon,
        "layer_norm_epsilon": epsilon,
        "tie_word_embeddings": not keys.has("output.weight"),
        "attention_bias": keys.has("attn_q.bias", "attn_qkv.bias", "attn_output.bias"),
        "mlp_bias": keys.has("ffn_up.bias", "ffn_up_shexp.bias"),
        "rope_parameters": _rope(keys, size),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # or transformers assumes its own
    }
    if inner := next(filter(None, keys.by_layer("feed_forward_length")), 0):
        config["intermediate_size"] = inner
    if keys.has("ffn_gate_inp.weight"):
        config |= {"num_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}
        config["moe_intermediate_size"] = keys.tensor("ffn_down_exps.weight").shape[-1]
    return config


def _rope(keys: Metadata, size: int) -> Settings:
    rope: Settings = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 1e4)}
    share = keys.get("rope.dimension_count", size) / size
    rope["partial_rotary_factor"] = (
        share if share >= 1 else math.nextafter(share, 1)
    )  # its product is cut to an integer
    if keys.has("rope_freqs.weight"):
        rope["frequency_divisors"] = keys.numbers("rope_freqs.weight")
    factor = keys.get("rope.scaling.factor", 0.0) or keys.get("rope.scale_linear", 0.0) or 1.0
    scaling = keys.get("rope.scaling.type", "linear")
    trained = {
        "original_max_position_embeddings": keys.size(
            "rope.scaling.original_context_length", keys.size("context_length")
        )
    }
    if keys.has("rope_factors_long.weight"):
        factors = {f"{each}_factor": keys.numbers(f"rope_factors_{each}.weight") for each in ("short", "long")}
        scale = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | factors | trained | {"rope_type": "longrope", "attention_factor": scale}
    if scaling == "none" or factor == 1:
        return rope
    rope |= {"rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        rope |= trained | {"truncate": keys.get("rope.scaling.yarn_truncate", keys.architecture != "gpt-oss")}
        for ours, theirs in (
            ("beta_fast", "beta_fast"),
            ("beta_slow", "beta_slow"),
            ("attention_factor", "attn_factor"),
        ):
            if value := keys.get(f"rope.scaling.yarn_{theirs}", 0.0):
                rope[ours] = value
    return rope


def _windows(keys: Metadata, period: int, default: int = 0) -> Settings:
    """Without a flag for each layer, every `period`-th one is full."""
    key, window = "attention.sliding_window_pattern", keys.get("attention.sliding_window", default)
    slides = (
        keys.by_layer(key) if keys.is_list(key) else [(index + 1) % keys.size(key, period) for index in keys.layers]
    )
    return {"sliding_window": window or 1, "layer_types": [SLIDING if each and window else FULL for each in slides]}


def _rope_by_layer_type(keys: Metadata, full: Settings, theta: float) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", theta)}
    return {"rope_parameters": {FULL: full, SLIDING: sliding}}


def _types(keys: Metadata, tensor: str, kind: str) -> Settings:
    """A layer is of that kind if it has that tensor."""
    return {"layer_types": [kind if has else FULL for has in keys.layers_with(tensor)]}


def _routing(keys: Metadata) -> Settings:
    return {
        "n_group": keys.get("expert_group_count", 1) or 1,
        "topk_group": keys.get("expert_group_used_count", 1) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0) or 1.0,
    }


def _shared_size(keys: Metadata) -> int:
    return keys.tensor("ffn_down_shexp.weight").shape[-1]


def _mamba(keys: Metadata) -> Settings:
    heads, inner, hidden = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size"), keys.size("embedding_length")
    return {
        "mamba_n_heads": heads,
        "mamba_head_dim": inner // heads,
        "mamba_expand": math.nextafter(inner / hidden, math.inf) if inner % hidden else inner // hidden,
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        **dict.fromkeys(("mamba_proj_bias", "use_bias"), keys.has("ssm_in.bias")),
    }


def llama(keys: Metadata) -> Settings:
    return usual(keys, "mixtral" if keys.has("ffn_gate_inp.weight") else "llama")


def smollm3(keys: Metadata) -> Settings:
    return usual(keys, "smollm3")


def mistral3(keys: Metadata) -> Settings:
    config = usual(keys, "ministral3")
    rope = {"original_max_position_embeddings": config["max_position_embeddings"]} | config["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys.get("attention.temperature_scale", 0.0)
    if weight := keys.get("rope.scaling.yarn_log_multiplier", 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": weight}
    return config | {"rope_parameters": rope}


def granite(keys: Metadata) -> Settings:
    """The hybrid family has the shared experts, and may do without RoPE."""
    rotates, has_experts = keys.get("rope.scaling.finetuned", True), keys.has("ffn_gate_inp.weight")
    config = usual(keys, "granitemoe" if has_experts else "granite")
    config |= {
        "attention_multiplier": keys.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.get("logit_scale", 0.0) or 1.0,
    }
    if not is_granite_hybrid(keys):
        return config
    config |= _types(keys, "ssm_in.weight", LINEAR) | (
        _mamba(keys) if keys.has("ssm_in.weight") else {"mamba_n_heads": 1}
    )
    return config | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if rotates else "nope",
        "num_local_experts": config.get("num_experts", 0),
        "shared_intermediate_size": _shared_size(keys) if has_experts else keys.size("feed_forward_length"),
    }


def is_granite_hybrid(keys: Metadata) -> bool:
    has_own_parts = keys.has("ssm_in.weight", "ffn_up_shexp.weight") or not keys.get("rope.scaling.finetuned", True)
    return keys.architecture == "granitehybrid" or has_own_parts


def qwen(keys: Metadata) -> Settings:
    config = usual(keys, keys.architecture.replace("moe", "_moe"))
    if keys.has("ffn_down_shexp.weight"):
        config["shared_expert_intermediate_size"] = _shared_size(keys)
    config["mlp_only_layers"] = [index for index, has in enumerate(keys.layers_with("ffn_down.weight")) if has]
    return config | {"norm_topk_prob": keys.get("expert_weights_norm", keys.architecture != "qwen2moe")}


def qwen_vl(keys: Metadata) -> Settings:
    config, model_type = qwen(keys), keys.architecture.replace("vl", "_vl").replace("moe", "_moe")
    config["rope_parameters"] |= keys.sections()
    return config | {"model_type": f"{model_type}_text", "deepstack_layers": keys.get("n_deepstack_layers", 0)}


def qwen_hybrid(keys: Metadata) -> Settings:
    key_heads, heads, key_size, size = delta_net_sizes(keys)
    model_type = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
    config = qwen(keys) | _types(keys, "ssm_out.weight", LINEAR)
    config["rope_parameters"] |= keys.sections()
    return config | {
        "model_type": model_type[keys.architecture],
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_size,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": size,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }


def delta_net_sizes(keys: Metadata) -> tuple[int, int, int, int]:
    """Key heads, value heads, and the size of each."""
    key_heads, heads, key_size, inner = (
        keys.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size", "inner_size")
    )
    keys.width(key_heads, key_size)
    if heads % key_heads or keys.width(heads, inner // heads) != inner:
        raise keys.refusal("ssm.time_step_rank")
    return key_heads, heads, key_size, inner // heads


def _gemma(keys: Metadata, model_type: str, layers_of_27b: int) -> Settings:
    """The file loses the scale of attention, which is the usual one but in the largest model."""
    config = usual(keys, model_type)
    is_27b, scale = len(keys.layers) == layers_of_27b, keys.get("attention.scale", 0.0)
    implied = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        "query_pre_attn_scalar": round(min(1 / scale, 2**16) ** 2) if scale > 0 else implied,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0.0) or None,
    }


def gemma2(keys: Metadata) -> Settings:
    cap = {"attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None}
    return _gemma(keys, "gemma2", 46) | _windows(keys, 2, 4096) | cap


def gemma3(keys: Metadata) -> Settings:
    config: Settings = _gemma(keys, "gemma3_text", 62) | {"mm_tokens_per_image": 256}
    return config | _windows(keys, 6) | _rope_by_layer_type(keys, config["rope_parameters"], 1e4)


def gemma4(keys: Metadata) -> Settings:
    config = usual(keys, "gemma4_text") | _windows(keys, 6)
    kv_heads, sizes = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    head_sizes = {FULL: config["head_dim"], SLIDING: keys.size("attention.key_length_swa")}
    keys.width(config["num_attention_heads"], head_sizes[SLIDING])
    by_layer = {
        str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[index]}
        for index, kind in enumerate(config["layer_types"])
    }
    return (
        config
        | _rope_by_layer_type(keys, config["rope_parameters"], 1e4)
        | {
            "per_layer_config": by_layer,
            "attention_k_eq_v": keys.layers_with("attn_k.weight") != keys.layers_with("attn_v.weight"),
            "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": sizes[-1] != sizes[0],
            "enable_moe_block": "num_experts" in config,
            "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "final_logit_softcapping": keys.get("final_logit_softcapping", 0.0) or None,
        }
    )


def olmo(keys: Metadata) -> Settings:
    if not keys.get("attention.sliding_window", 0):
        return usual(keys, "olmo2")
    config = usual(keys, "olmo3")
    full = config["rope_parameters"]
    return config | _windows(keys, 4) | _rope_by_layer_type(keys, full, full["rope_theta"])


def olmoe(keys: Metadata) -> Settings:
    clip = keys.get("attention.clamp_kqv", 0.0) or None
    return usual(keys, "olmoe") | {"norm_topk_prob": keys.get("expert_weights_norm", False), "clip_qkv": clip}


def phi3(keys: Metadata) -> Settings:
    config = usual(keys, "phi3")
    trained = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    window = keys.get("attention.sliding_window", 0) or None
    return config | {"original_max_position_embeddings": trained, "sliding_window": window}


def glm4(keys: Metadata) -> Settings:
    return usual(keys, "glm4")


def gpt(keys: Metadata) -> Settings:
    """GPT-2 and BLOOM. Their configs compute the head's size, and have no RoPE."""
    config = usual(keys, keys.architecture)
    return {key: value for key, value in config.items() if key not in ("head_dim", "rope_parameters")}


def gpt_neox(keys: Metadata) -> Settings:
    return usual(keys, "gpt_neox") | {"use_parallel_residual": keys.get("use_parallel_residual", True)}


def mpt(keys: Metadata) -> Settings:
    if keys.get("attention.max_alibi_bias", 8.0) != 8:
        raise keys.refusal("attention.max_alibi_bias")
    return gpt(keys) | {"attn_config": {"clip_qkv": keys.get("attention.clamp_kqv", 0.0) or None}}


def gpt_oss(keys: Metadata) -> Settings:
    config = usual(keys, "gpt_oss") | _windows(keys, 2)
    return config | {"intermediate_size": keys.tensor("ffn_down_exps.weight").shape[-1]}


def lfm2(keys: Metadata) -> Settings:
    config = usual(keys, keys.architecture.replace("moe", "_moe")) | _types(keys, "shortconv.conv.weight", "conv")
    return config | {
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": keys.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": keys.get("leading_dense_block_count", 0),
        "use_expert_bias": keys.has("exp_probs_b.bias"),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0) or 1.0,
    }


def nemotron_h(keys: Metadata) -> Settings:
    config, pattern = usual(keys, "nemotron_h") | _mamba(keys), ["-"] * len(keys.layers)
    for sign, tensor in (("M", "ssm_in"), ("*", "attn_output"), ("E", "ffn_gate_inp")):
        pattern = [
            sign if has else other for other, has in zip(pattern, keys.layers_with(f"{tensor}.weight"), strict=True)
        ]
    if "-" in pattern:
        config["intermediate_size"] = keys.tensor("ffn_up.weight").shape[0]
    if "E" in pattern:
        config |= _routing(keys) | {"moe_shared_expert_intermediate_size": _shared_size(keys)}
        config["moe_latent_size"] = keys.get("moe_latent_size", 0) or None
    del config["rope_parameters"], config["mamba_expand"]
    return config | {"hybrid_override_pattern": "".join(pattern)}


def deepseek2(keys: Metadata) -> Settings:
    if keys.get("expert_gating_func", 2 if keys.has("exp_probs_b.bias") else 1) != 2:
        raise keys.error("its experts are routed by a softmax, as in DeepSeek-V2, which is not supported")
    heads, rotated = keys.size("attention.head_count"), keys.size("rope.dimension_count")
    key_size, value_size = (
        keys.get(f"attention.{each}_length_mla", 0) or keys.size(f"attention.{each}_length")
        for each in ("key", "value")
    )
    keys.width(heads, max(key_size, rotated, keys.size("attention.kv_lora_rank") // heads))
    config = usual(keys, "deepseek_v3", size=rotated) | _routing(keys)
    if weight := 10 * keys.get("rope.scaling.yarn_log_multiplier", 0.0):
        config["rope_parameters"] |= {"mscale": weight, "mscale_all_dim": weight}
    return config | {
        "num_key_value_heads": heads,
        "q_lora_rank": keys.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": value_size,
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_shared_experts": keys.get("expert_shared_count", 1),
    }
