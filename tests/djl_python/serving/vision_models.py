"""Tiny vision-language models of each family, as folders and as GGUF files."""

import re
from types import SimpleNamespace

import gguf
import numpy as np
import torch
import transformers

from djl_python.serving.vision.tower import QwenProcessor
from tests import gguf_files
from tests.djl_python.engine.models import TINY, randomize, rope

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 4}
_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_GRID = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
_CLIP = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TEXT = TINY | {"vocab_size": 49200, "max_position_embeddings": 1024, "hidden_size": 96, "num_hidden_layers": 3}

_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "intermediate_size": 24}
_QWEN_TOWER |= {"out_hidden_size": 96}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_SECTIONS, _INTERLEAVED = rope("default", mrope_section=[2, 3, 3]), rope("default", mrope_section=[4, 2, 2])
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
_DELTA_NET |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
# The decoder's settings, and the tower's.
_QWENS = {
    "qwen2_vl": (_SECTIONS, {"depth": 2, "num_heads": 2, "patch_size": 4, "embed_dim": 16, "hidden_size": 96}),
    "qwen2_5_vl": (_SECTIONS, _QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 16}),
    "qwen3_vl": (_INTERLEAVED | {"head_dim": 16}, _QWEN3_TOWER),
    "qwen3_vl_moe": (_INTERLEAVED | _EXPERTS | {"head_dim": 16}, _QWEN3_TOWER),
    "qwen3_5": (
        _DELTA_NET | {"head_dim": 24} | rope("default", mrope_section=[2, 2, 2], partial_rotary_factor=0.5),
        _QWEN_TOWER | {"num_position_embeddings": 16},
    ),
}
_PROJECTORS = {"qwen2_vl": "qwen2vl_merger", "qwen2_5_vl": "qwen2.5vl_merger", "qwen3": "qwen3vl_merger"}


def save_vision_model(folder, family, smol_folder):
    """Returns transformers' model and processor."""
    named = {"extra_special_tokens": _GEMMA_TOKENS} if family == "gemma3" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder, **named)
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<|image_pad|>"], True)
    text, tower, more = {"model_type": "llama"}, _TOWER, {}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor, more = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16), {"pad_token_id": 2}
    elif family == "llava":
        processor = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**_CROPPED), tokenizer, **_CLIP)
    elif family == "llava_next":
        images = transformers.LlavaNextImageProcessorPil(**_CROPPED, **_GRID)
        processor, more = transformers.LlavaNextProcessor(images, tokenizer, **_CLIP), _GRID
    elif family == "gemma3":  # its windows are shorter than an image, whose 64 tokens fill several blocks and spans
        images = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
        processor, more = (
            transformers.Gemma3Processor(images, tokenizer, image_seq_length=64),
            {"mm_tokens_per_image": 64},
        )
        text = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40, "num_hidden_layers": 6}
        tower = _TOWER | {"image_size": 64, "vision_use_head": False}
    else:
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096})
        processor, (text, tower) = QwenProcessor(images, tokenizer), _QWENS[family]
    config = transformers.AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(tower), **more)
    config.image_token_id = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "image_token", processor.image_token))
    torch.manual_seed(0)
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(folder)
    for part in (images, tokenizer) if family in _QWENS else [processor]:
        part.save_pretrained(folder)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), processor


def reference_inputs(model, processor, text, images):
    if not isinstance(processor, QwenProcessor):
        return dict(processor(text=text, images=images or None, return_tensors="pt"))
    pixels = dict(processor.image_processor(images, return_tensors="pt")) if images else {}
    counts = (int(grid.prod()) // 4 for grid in pixels.get("image_grid_thw", ()))
    text = re.sub(re.escape(processor.image_token), lambda found: found[0] * next(counts), text)
    inputs = dict(processor.tokenizer(text, return_tensors="pt"))
    return inputs | pixels | {"mm_token_type_ids": (inputs["input_ids"] == model.config.image_token_id).int()}


def write_gguf(folder, model, processor, source, type_of=lambda name: gguf.GGMLQuantizationType.F32):
    """The model and its mmproj, as llama.cpp's converter writes them. `source` has the tokenizer."""
    folder.mkdir(exist_ok=True)
    decoder = model.get_decoder()
    tensors = {f"model.{name}": each for name, each in decoder.state_dict().items()}
    alone = SimpleNamespace(config=decoder.config, model=decoder, get_input_embeddings=decoder.get_input_embeddings)
    alone.state_dict = lambda: tensors | {"lm_head.weight": model.lm_head.weight.detach()}
    architecture, keys, tensors = gguf_files.convert(alone)
    if sections := decoder.config.rope_parameters.get("mrope_section"):
        keys["rope.dimension_sections"] = [*sections, 0]
        keys["n_deepstack_layers"] = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    more = gguf_files.text_keys(source, "smollm", decoder.config.vocab_size)
    gguf_files.write(folder / "model.gguf", architecture, keys, tensors, type_of, more)
    tower = dict(_name_tower(model))
    gguf_files.write(
        folder / "mmproj-F16.gguf", "clip", {}, tower, type_of, _tower_keys(model.config, processor.image_processor)
    )
    return folder


def _tower_keys(config, images):
    vision, kind = config.vision_config.to_dict(), config.model_type
    keys = {
        "embedding_length": vision.get("embed_dim") or vision["hidden_size"],
        "attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
        "attention.layer_norm_epsilon": vision.get("layer_norm_eps", 1e-6),
        "image_size": vision.get("image_size", 560),
        "patch_size": vision["patch_size"],
        "image_mean": list(images.image_mean),
        "image_std": list(images.image_std),
        "projector.scale_factor": getattr(config, "scale_factor", 2),
    }
    if kind.startswith("qwen"):
        keys |= {"image_min_pixels": images.size.shortest_edge, "image_max_pixels": images.size.longest_edge}
        keys |= {"n_wa_pattern": 2, "window_size": vision.get("window_size", 112)}
    elif kind == "idefics3":
        keys["preproc_image_size"] = images.size.longest_edge
    projector = next((name for start, name in _PROJECTORS.items() if kind.startswith(start)), kind)
    return {"clip.projector_type": projector} | {f"clip.vision.{key}": value for key, value in keys.items()}


def _name_tower(model):
    names, is_qwen3 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32), model.config.model_type.startswith("qwen3")
    # To the names that the checkpoints were published with, which the package knows.
    renames = {
        r"^model\.(?=visual\.(?!deep)|multi)": "",
        r"^model\.vision_tower": "vision_tower.vision_model",
        "_weight$": ".weight",
    }
    renames |= {"merger.linear_fc1": "merger.mlp.0", "merger.linear_fc2": "merger.mlp.2", "merger.norm": "merger.ln_q"}
    for name, tensor in model.state_dict().items():
        if re.search("language_model|text_model|lm_head", name):
            continue
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        array = tensor.float().numpy() + ("soft_emb_norm" in name)
        if name == "visual.patch_embed.proj.weight":
            yield from (("v.patch_embd.weight", array[:, :, 0]), ("v.patch_embd.weight.1", array[:, :, 1]))
        else:
            parts = (
                {"qkv": array} if is_qwen3 or ".qkv." not in name else dict(zip("qkv", np.split(array, 3), strict=True))
            )
            for part, rows in parts.items():
                yield names.get_name(name.replace("qkv", part), (".weight", ".bias")), rows
