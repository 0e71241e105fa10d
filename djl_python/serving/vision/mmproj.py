"""A GGUF model's vision tower is a file of its own, the mmproj. It is read as the checkpoint that it came from."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from djl_python.engine.weights.checkpoint import GGUF_KEY, Checkpoint
from djl_python.engine.weights.gguf.header import GgufFile
from djl_python.engine.weights.tensors import Weight, computed
from djl_python.serving.vision.tower import QwenProcessor, TowerFiles
from protocol.errors import shorten

_FEWEST_QWEN_TOKENS, _MOST_QWEN_TOKENS = 4, 4096  # of an image, where the file does not say
_LARGEST_SIZE = 2**24


class _Mmproj:
    """The file is untrusted. Raises ValueError for a key or a tensor that is missing or absurd."""

    def __init__(self, file: GgufFile, text: dict[str, Any], tokenizer: Any) -> None:
        self.tensors: dict[str, Weight] = dict(file.tensors)
        self.tokenizer, self.metadata = tokenizer, file.metadata
        self.width, self.patch = self.size("embedding_length"), self.size("patch_size")
        self.layers = sum(bool(re.fullmatch(r"v\.blk\.\d+\.ln1\.weight", name)) for name in self.tensors)
        self.text = {"hidden_size": text["hidden_size"], "num_attention_heads": 1, "num_key_value_heads": 1}
        self.colours = {
            key: np.asarray(self.metadata[f"clip.vision.{key}"]).tolist() for key in ("image_mean", "image_std")
        }
        if self.shape("v.blk.0.ffn_down.weight")[0] != self.width:  # early files have these the wrong way round
            swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.tensors = {
                re.sub("|".join(swap), lambda old: swap[old[0]], name): each for name, each in self.tensors.items()
            }
        self.inner = self.shape("v.blk.0.ffn_up.weight")[0]

    def size(self, key: str, default: int = 0) -> int:
        if type(value := self.metadata.get(f"clip.vision.{key}", default)) is not int or not 0 < value <= _LARGEST_SIZE:
            raise ValueError(f"its key clip.vision.{key} is missing or absurd")
        return value

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return self.tensors[name].shape

    def renamed(self, names: dict[str, str]) -> dict[str, Weight]:
        tensors = self.tensors
        for pattern, replacement in names.items():
            tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
        return tensors

    def siglip(self) -> dict[str, Any]:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.size("attention.head_count"),
            "image_size": self.size("image_size"),
            "patch_size": self.patch,
            "layer_norm_eps": float(self.metadata.get("clip.vision.attention.layer_norm_epsilon", 1e-6)),
        }

    def stack(self, target: str, names: list[str], axis: int) -> None:
        """Join tensors that the file has cut apart, along a new axis or along the first."""
        parts = [self.tensors.pop(name) for name in names]
        shape = list(parts[0].shape)
        shape[axis : axis + (not axis)] = [len(parts) * (1 if axis else shape[0])]
        self.tensors[target] = computed(
            parts[0], lambda _: np.stack([each.floats() for each in parts], axis), tuple(shape)
        )


def _siglip_names(tower: str) -> dict[str, str]:
    return {
        r"^v\.blk\.": f"{tower}.encoder.layers.",
        r"^v\.(patch|position)_embd": rf"{tower}.embeddings.\1_embedding",
        r"^v\.post_ln": f"{tower}.post_layernorm",
        r"\.attn_(q|k|v|out)\.": r".self_attn.\1_proj.",
        r"\.ln(\d)\.": r".layer_norm\1.",
        r"\.ffn_up\.": ".mlp.fc1.",
        r"\.ffn_down\.": ".mlp.fc2.",
    }


def _gemma3(file: _Mmproj) -> TowerFiles:
    vision, tokenizer = file.siglip() | {"vision_use_head": False}, file.tokenizer
    side = vision["image_size"]
    tokens = (side // file.patch // file.size("projector.scale_factor", 4)) ** 2
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = type(tokenizer).from_pretrained(tokenizer.name_or_path, extra_special_tokens=named)
    config = transformers.Gemma3Config(
        text_config=file.text,
        vision_config=vision,
        mm_tokens_per_image=tokens,
        image_token_index=tokenizer.image_token_id,
    )
    norm = "mm.soft_emb_norm.weight"
    file.tensors[norm] = computed(file.tensors[norm], lambda weights: weights - 1)  # the file has added Gemma's 1
    names = {r"^mm\.": "model.multi_modal_projector.mm_", r"projection\.weight": "projection_weight"}
    images = transformers.Gemma3ImageProcessorPil(size={"height": side, "width": side}, **file.colours)
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=tokens)
    return TowerFiles(config, processor, file.renamed(_siglip_names("model.vision_tower") | names))


def _idefics3(file: _Mmproj) -> TowerFiles:
    vision, factor = file.siglip(), file.size("projector.scale_factor", 2)
    side, text = vision["image_size"], file.text | {"model_type": "llama"}
    sizes = {"size": file.size("preproc_image_size", 4 * side), "max_image_size": side}
    edges: dict[str, Any] = {key: {"longest_edge": size} for key, size in sizes.items()}
    images = transformers.Idefics3ImageProcessorPil(**edges, **file.colours)
    processor = transformers.Idefics3Processor(
        images, file.tokenizer, image_seq_len=(side // file.patch // factor) ** 2
    )
    config = transformers.Idefics3Config(  # type: ignore[call-arg]
        text_config=text,
        vision_config=vision,
        scale_factor=factor,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    names = _siglip_names("model.vision_model") | {r"^mm\.model\.fc": "model.connector.modality_projection.proj"}
    return TowerFiles(config, processor, file.renamed(names))


def _qwen(file: _Mmproj, model_type: str, vision: dict[str, Any], names: dict[str, str]) -> TowerFiles:
    file.stack("v.patch_embd.weight", ["v.patch_embd.weight", "v.patch_embd.weight.1"], axis=2)
    for name in [name for name in file.tensors if ".attn_q." in name]:
        file.stack(name.replace("_q.", "_qkv."), [name.replace("_q.", f"_{part}.") for part in "qkv"], axis=0)
    merge = file.size("spatial_merge_size", 2)
    shape = {"depth": file.layers, "num_heads": file.size("attention.head_count"), "patch_size": file.patch}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=file.text,
        vision_config=shape | {"spatial_merge_size": merge} | vision,
        image_token_id=file.tokenizer.convert_tokens_to_ids(QwenProcessor.image_token),
    )
    area = (file.patch * merge) ** 2
    size = {"shortest_edge": file.size("image_min_pixels", _FEWEST_QWEN_TOKENS * area)}
    size["longest_edge"] = file.size("image_max_pixels", _MOST_QWEN_TOKENS * area)
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=file.patch, merge_size=merge, **file.colours)
    common = {r"^(v|mm)\.": "model.visual.", r"\.blk\.": ".blocks.", r"\.patch_embd": ".patch_embed.proj"}
    common |= {r"\.attn_qkv": ".attn.qkv", r"\.attn_out": ".attn.proj", r"\.ln(\d)\.": r".norm\1."}
    return TowerFiles(config, QwenProcessor(images, file.tokenizer), file.renamed(names | common))


_QWEN2_MERGER = {r"^mm\.": "mm.merger.mlp.", r"^v\.post_ln": "v.merger.ln_q"}


def _qwen2(file: _Mmproj) -> TowerFiles:
    vision = {"embed_dim": file.width, "mlp_ratio": file.inner // file.width, "hidden_size": file.text["hidden_size"]}
    return _qwen(file, "qwen2_vl", vision, _QWEN2_MERGER | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"})


def _qwen2_5(file: _Mmproj) -> TowerFiles:
    period = file.size("n_wa_pattern")  # so many layers end with one that sees the whole image
    vision = {"hidden_size": file.width, "intermediate_size": file.inner, "out_hidden_size": file.text["hidden_size"]}
    windows = {
        "fullatt_block_indexes": [*range(period - 1, file.layers, period)],
        "window_size": file.size("window_size", 112),
    }
    return _qwen(file, "qwen2_5_vl", vision | windows, _QWEN2_MERGER | {r"ffn_(\w+)": r"mlp.\1_proj"})


def _qwen3(file: _Mmproj) -> TowerFiles:
    stacked = [index for index in range(file.layers) if f"v.deepstack.{index}.fc1.weight" in file.tensors]
    vision = {"hidden_size": file.width, "intermediate_size": file.inner, "out_hidden_size": file.text["hidden_size"]}
    own = {"deepstack_visual_indexes": stacked, "num_position_embeddings": file.shape("v.position_embd.weight")[0]}
    names = {rf"deepstack\.{layer}\.": f"deepstack_merger_list.{index}." for index, layer in enumerate(stacked)}
    names |= {
        r"^mm\.0": "mm.merger.fc1",
        r"^mm\.2": "mm.merger.fc2",
        "post_ln": "merger.norm",
        "position_embd": "pos_embed",
    }
    names |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", r"\.fc(\d)": r".linear_fc\1"}
    return _qwen(file, "qwen3_vl", vision | own, names)


class _Projector(NamedTuple):
    read: Callable[[_Mmproj], TowerFiles]
    architectures: tuple[str, ...]  # of the models that it is for


_PROJECTORS = {
    "gemma3": _Projector(_gemma3, ("gemma3",)),
    "idefics3": _Projector(_idefics3, ("llama", "granite")),
    "qwen2vl_merger": _Projector(_qwen2, ("qwen2vl",)),
    "qwen2.5vl_merger": _Projector(_qwen2_5, ("qwen2vl",)),
    "qwen3vl_merger": _Projector(_qwen3, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")),
}


def read_mmproj(path: Path, checkpoint: Checkpoint) -> TowerFiles:
    """Raises ValueError or LoadError."""
    file, text = GgufFile([path]), checkpoint.config
    kind = str(file.metadata.get("clip.projector_type") or file.metadata.get("clip.vision.projector_type"))
    try:
        if kind not in _PROJECTORS:
            raise ValueError(f"its projector is {shorten(kind)!r}, and those supported are {', '.join(_PROJECTORS)}")
        stacked = sum(bool(re.fullmatch(r"v\.deepstack\.\d+\.fc1\.weight", name)) for name in file.tensors)
        if text[GGUF_KEY] not in _PROJECTORS[kind].architectures or stacked != text.get("deepstack_layers", 0):
            raise ValueError(f"its projector is {kind}, which is for another model than this {text[GGUF_KEY]}")
        return _PROJECTORS[kind].read(
            _Mmproj(file, text, transformers.TokenizersBackend.from_pretrained(checkpoint.folder))
        )
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path}: {f'it lacks {error}' if isinstance(error, KeyError) else error}") from None
