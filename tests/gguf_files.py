"""Write a transformers model as a GGUF file, by llama.cpp's conventions and with the `gguf` package's names.

`benchmarks.gguf_conventions` checks that llama.cpp computes from these files what transformers does from the models.
"""

import json
import math
import re
import zlib
from typing import NamedTuple

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_5_vl_text": "qwen2vl",
    "ministral3": "mistral3",
    "granitemoehybrid": "granitehybrid",
    "olmo3": "olmo2",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "gemma4_unified_text": "gemma4",
    "nemotron_h": "nemotron_h",
}
_PAIRS_NEIGHBOURS = {"llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid"}
_DELTA_NETS = {"qwen3next", "qwen35", "qwen35moe"}
# GGUF's key, and the attributes of a config that may give it.
_KEYS = {
    "context_length": "max_position_embeddings max_seq_len",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_epsilon layer_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "moe_latent_size": "moe_latent_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "ssm.conv_kernel": "mamba_d_conv conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "mamba_d_state ssm_state_size linear_key_head_dim",
    "ssm.group_count": "mamba_n_groups n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads mamba_num_heads linear_num_value_heads",
    "shortconv.l_cache": "conv_L_cache",
}
_FLOAT_KEYS = re.compile(r".*(scale|epsilon|softcapping|freq_base.*|factor|multiplier|clamp_kqv|alibi_bias|beta_.*)")
_STAYS_FLOAT = re.compile(r"norm|conv1d|conv\.conv|gate_inp|position")
_STACK = re.compile(r"\.(experts|shared_mlp)\.(gate_up|input|down|up|output)_(?:proj|linear)(_bias|\.weight|)$")
_RENAMES = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"\.(layer_scalar|sinks)$": r".\1.weight",
    r"\.router\.scale$": ".router.proj.scale",
    r"^transformer\.(h\.\d+\.post_attention_layernorm|word_embeddings_layernorm)": r"\1",
    r"^embed_out": "lm_head",
    r"^model\.embeddings": "model.embed_tokens",
}


def architecture_of(config):
    if config.model_type == "granitemoehybrid" and "linear_attention" not in config.layer_types:
        return "granite"
    if config.model_type == "nemotron_h" and "moe" in config.layer_types:
        return "nemotron_h_moe"
    return _ARCHITECTURES.get(config.model_type) or config.model_type.removesuffix("_text").replace("_", "")


def convert(model):
    """The architecture, its keys without their prefix, and float32 tensors by their GGUF names."""
    architecture = architecture_of(model.config)
    tensors = dict(_name_tensors(model, architecture))
    keys = _list_keys(model, architecture, tensors)
    _rearrange(model.config, architecture, tensors, keys)
    return architecture, keys, tensors


def _name_tensors(model, architecture):
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], model.config.num_hidden_layers)
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        array, block = tensor.float().numpy(), "blk.{}.".format(*re.findall(r"\.(\d+)\.", name) or [""])
        if name == "lm_head.weight" and tensor.data_ptr() == model.get_input_embeddings().weight.data_ptr():
            continue
        if stack := _STACK.search(name):
            yield from _name_stack(model.config, architecture, block, array, *stack.groups())
            continue
        if name.endswith("per_expert_scale"):
            yield f"{block}ffn_down_exps.scale", array
            continue
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        spellings = name, name.replace("model.", "backbone."), name.replace("router.weight", "router.layer.weight")
        found = (names.get_name(each, (".weight", ".bias", ".scale")) for each in spellings)
        yield next(filter(None, found), name), array


def _name_stack(config, architecture, block, array, kind, part, ending):
    ending = ".bias" if ending == "_bias" else ".weight"
    suffix = "_exps" if kind == "experts" else "_shexp" * bool(config.num_local_experts)
    if architecture == "gpt-oss":
        array = array.swapaxes(1, 2) if ending == ".weight" else array
        halves = array[:, 0::2], array[:, 1::2]
    if part in ("up", "down", "output") or architecture in ("gemma4", "qwen35moe"):
        yield f"{block}ffn_{part.replace('output', 'down')}{suffix}{ending}", array
    else:
        halves = halves if architecture == "gpt-oss" else np.split(array, 2, -2)
        yield from zip((f"{block}ffn_{half}{suffix}{ending}" for half in ("gate", "up")), halves, strict=True)


def _list_keys(model, architecture, tensors):
    config, layers = model.config, range(model.config.num_hidden_layers)
    stored = config.to_dict()
    stored |= {usual: stored[own] for usual, own in config.attribute_map.items() if own in stored}
    keys = {"block_count": len(layers), "context_length": 1024, "feed_forward_length": 4 * config.hidden_size}
    for key, names in _KEYS.items():
        if values := [stored[name] for name in names.split() if stored.get(name) is not None]:
            keys[key] = values[0]

    def rows(name, axis=0):
        return [tensors.get(f"blk.{index}.{name}.weight", np.empty((0, 0))).shape[axis] for index in layers]

    if not any(rows("ffn_gate_inp")):
        keys = {key: value for key, value in keys.items() if not key.startswith("expert")}
    if any(rows("ssm_out")):
        keys["ssm.inner_size"] = max(rows("ssm_out", 1))
    if architecture in ("granitehybrid", "lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe"):
        keys["attention.head_count_kv"] = [config.num_key_value_heads * bool(each) for each in rows("attn_q")]
    if architecture in ("gemma2", "gemma3", "gemma4", "gpt-oss", "phi3") or config.model_type == "olmo3":
        keys["attention.sliding_window"] = config.sliding_window or 0
    if architecture in ("deepseek2", "nemotron_h_moe"):
        keys |= {"expert_weights_norm": config.norm_topk_prob, "expert_gating_func": 2}
    keys |= _rope_keys(model, architecture, tensors, stored)

    if config.model_type == "granitemoehybrid":
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
        keys["ssm.inner_size"] = config.mamba_expand * config.hidden_size
        size = "expert_shared_feed_forward_length" if config.num_local_experts else "feed_forward_length"
        keys[size] = config.shared_intermediate_size
    elif architecture.startswith("lfm2"):
        keys |= {"feed_forward_length": max(rows("ffn_up")), "expert_gating_func": 2}
    elif architecture.startswith("nemotron_h"):
        keys["feed_forward_length"] = [max(sizes) for sizes in zip(rows("ffn_up"), rows("ffn_up_exps", 1), strict=True)]
    elif architecture == "gptneox":
        keys["use_parallel_residual"] = config.use_parallel_residual
    elif architecture == "mpt":
        keys |= {"attention.max_alibi_bias": 8, "attention.clamp_kqv": config.attn_config.clip_qkv or 0}
    elif architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    elif architecture in _DELTA_NETS:
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        keys["rope.dimension_sections"] = [keys["rope.dimension_count"] // 6] * 3 + [0]
    elif architecture == "deepseek2":
        rank, rotated = config.kv_lora_rank, config.qk_rope_head_dim
        keys |= {"attention.head_count_kv": 1, "attention.key_length": rank + rotated, "attention.value_length": rank}
        keys |= {"attention.key_length_mla": config.qk_head_dim, "attention.value_length_mla": config.v_head_dim}
        keys["leading_dense_block_count"] = sum(map(bool, rows("ffn_up")))
    elif architecture == "gemma4":
        slides, sizes = [kind == "sliding_attention" for kind in config.layer_types], rows("attn_q_norm")
        full, sliding = sizes[-1], sizes[slides.index(True)]
        kv_heads = {size: width // size for width, size in zip(rows("attn_k"), sizes, strict=True) if width}
        keys |= {
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": [kv_heads[each] for each in sizes],
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: full, f"{key}_swa": sliding}
        keys |= {"feed_forward_length": rows("ffn_up")}
        keys.setdefault("embedding_length_per_layer_input", 0)
        tensors["rope_freqs.weight"] = np.where(np.arange(full // 2) < full // 8, 1, 1e30)
    return keys


def _rope_keys(model, architecture, tensors, stored):
    if not (rope := stored.get("rope_parameters")):
        return {}
    size = (
        stored.get("qk_rope_head_dim")
        or stored.get("head_dim")
        or stored["hidden_size"] // stored["num_attention_heads"]
    )
    keys = {"rope.freq_base_swa": rope["sliding_attention"]["rope_theta"]} if "sliding_attention" in rope else {}
    rope = rope.get("full_attention", rope)
    width = int(size * rope.get("partial_rotary_factor", 1))
    keys |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": width}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-np.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    if rope["rope_type"] == "longrope":
        tensors |= {f"rope_factors_{each}.weight": np.array(rope[f"{each}_factor"]) for each in ("long", "short")}
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("truncate") and architecture == "gpt-oss":
        keys["rope.scaling.yarn_truncate"] = True
    if trained := rope.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = trained
    if weight := rope.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = weight * (0.1 if architecture == "deepseek2" else 1)
    if beta := rope.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = beta
    return keys


def _rearrange(config, architecture, tensors, keys):
    heads = config.num_attention_heads
    for name, array in list(tensors.items()):
        module = name.split(".", 2)[-1].removesuffix(".weight").removesuffix(".bias")
        if architecture in _PAIRS_NEIGHBOURS and module in ("attn_q", "attn_k"):
            array = _swap_rows(array, heads if module == "attn_q" else config.num_key_value_heads, 2, -1, 1)
        elif architecture in ("gptneox", "bloom") and module == "attn_qkv":
            array = _swap_rows(array, 1, heads, 3, -1)
        elif architecture == "gpt2" and name.startswith("blk") and array.ndim == 2:
            array = array.T
        elif architecture in ("gemma2", "gemma3", *_DELTA_NETS) and name.endswith("norm.weight") and "ssm" not in name:
            array = array + 1
        elif module in ("ssm_conv1d", "shortconv.conv", "ffn_gate_inp_shexp"):
            array = array.squeeze()
        elif module == "ssm_a":
            array = -np.exp(array)
        if "ssm.group_count" in keys and architecture not in _DELTA_NETS:
            shapes = {"ssm_a": (-1, 1), "ssm_d": (-1, 1), "ssm_norm": (keys["ssm.group_count"], -1)}
            array = array.reshape(shapes.get(module, array.shape))
        tensors[name] = _tile_value_heads(config, module, array) if architecture.startswith("qwen35") else array

        if module == "attn_kv_b":
            plain, values = np.split(tensors.pop(name).reshape(heads, -1, array.shape[1]), [config.qk_nope_head_dim], 1)
            tensors |= {name.replace("kv_b", "k_b"): plain.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
        elif module == "ssm_in" and architecture == "qwen3next":
            by_head = tensors.pop(name).reshape(config.linear_num_key_heads, -1, array.shape[1])
            both, values = np.split(by_head, [2 * config.linear_key_head_dim], 1)
            *qkv, gate = (part.reshape(-1, array.shape[1]) for each in (both, values) for part in np.split(each, 2, 1))
            tensors |= {name.replace("ssm_in", "attn_qkv"): np.vstack(qkv), name.replace("ssm_in", "attn_gate"): gate}


def _swap_rows(array, *shape):
    """With its rows seen as four axes, exchange the middle two."""
    return array[np.arange(len(array)).reshape(shape).swapaxes(1, 2).ravel()]


def _tile_value_heads(config, module, array):
    key_heads = config.linear_num_key_heads
    shape = 1, key_heads, config.linear_num_value_heads // key_heads, -1
    if module in ("attn_qkv", "ssm_conv1d"):
        before, values = np.split(array, [2 * key_heads * config.linear_key_head_dim])
        return np.concatenate([before, _swap_rows(values, *shape)])
    if module == "ssm_out":
        return _swap_rows(array.T, *shape).T
    return _swap_rows(array, *shape) if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") else array


def text_keys(folder, pre, size=0):
    """A model's byte-level BPE, special tokens and chat template."""
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in stored["model"]["vocab"].items()}
    for added in stored["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    listed = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size or len(tokens))]
    special = gguf.SpecialVocab(folder, load_merges=True)
    keys = {"model": "gpt2", "pre": pre, "tokens": [text for text, _ in listed], "merges": special.merges}
    keys |= {"token_type": [int(kind) for _, kind in listed], "add_bos_token": False}
    keys |= {f"{name}_token_id": token for name, token in special.special_token_ids.items() if name in ("bos", "eos")}
    template = {"tokenizer.chat_template": special.chat_template} if special.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def byte_vocabulary(size):
    """SentencePiece's bytes, and nothing else of use."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [f"word{index}" for index in range(size - len(tokens))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * (size - 259)}
    keys |= {"scores": [0.0] * size, "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def random_blocks(kind, shape, seed=0, deviation=0.2):
    """Any bytes are a valid block. These have scales that give weights of about that standard deviation."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng, count = np.random.default_rng(seed), math.prod(shape) // weights
    with np.errstate(all="ignore"):
        blocks = rng.integers(0, 256, (2**14, size), np.uint8)
        values = gguf.dequantize(blocks, kind).astype(np.float64)
        misses = np.nan_to_num(abs(np.log(np.sqrt((values**2).mean(1)) / deviation)), nan=np.inf)
    return rng.choice(blocks[np.argsort(misses)[:256]], count).reshape(*shape[:-1], -1)


class RandomWeights(NamedTuple):
    shape: tuple[int, ...]
    deviation: float


def write(path, architecture, keys, tensors, type_of=lambda name: Type.F32, more=None, **writer_options):
    """`more` are keys with their whole names. A type that the package cannot quantize to gets random blocks."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    own = {f"{architecture}.{key}": float(each) if _FLOAT_KEYS.fullmatch(key) else each for key, each in keys.items()}
    for key, value in (
        own | (byte_vocabulary(tensors["token_embd.weight"].shape[0]) if more is None else more)
    ).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, array in tensors.items():
        is_matrix = len(array.shape) > 1 and name.endswith("weight") and not _STAYS_FLOAT.search(name)
        kind = type_of(name) if is_matrix else Type.F32
        kind = Type.F16 if array.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        writer.add_tensor(name, _encode(array, kind, zlib.crc32(name.encode())), raw_dtype=kind)
    return _finish(writer, path)


def _encode(array, kind, seed):
    if isinstance(array, RandomWeights):
        return random_blocks(kind, array.shape, seed, array.deviation)
    try:
        return gguf.quantize(np.ascontiguousarray(array, np.float32), kind)
    except NotImplementedError:
        return random_blocks(kind, array.shape, seed, array.std())


def widen_file(source, target):
    """The same model in float32, as the `gguf` package reads it."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), use_temp_file=True)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    return _finish(writer, target)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
