"""The checkpoints that are compared, and their GGUF files."""

import shutil

import numpy as np
import torch
import transformers

from tests import gguf_files
from tests.gguf_files import Type
from tests.support import SMOL, model_folder

RANDOM, RANDOM_7B = "random-1b", "random-7b"  # the second exists only as GGUF files of 4 bits

# The layers of Llama-3.2-1B under SmolLM2's vocabulary: 1.07 billion parameters.
_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_SPLITTINGS = {"llama": "smollm", "smollm3": "smaug-bpe", "granitemoe": "refact", "granitemoehybrid": "dbrx"}


def find_checkpoint(model, scratch):
    if model != RANDOM:
        return model_folder(model)
    if not ((folder := scratch / RANDOM) / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(model_folder(SMOL) / name, folder)
    return folder


def find_tokenizer(model):
    return model_folder(SMOL if model in (RANDOM, RANDOM_7B) else model) / "tokenizer.json"


def write_gguf(path, checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    text = gguf_files.text_keys(checkpoint, _SPLITTINGS[model.config.model_type], model.config.vocab_size)
    gguf_files.write(path, *gguf_files.convert(model), lambda _: Type.F16, text)


def write_random_gguf(path, kind):
    """The layers of Llama-3.1-8B under SmolLM2's vocabulary, with llama.cpp's mix of types: 7.4 billion parameters."""
    keys = {"block_count": 32, "context_length": 8192, "embedding_length": 4096, "feed_forward_length": 14336}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5}
    layer = dict.fromkeys(("attn_q", "attn_output"), (4096, 4096)) | dict.fromkeys(("attn_k", "attn_v"), (1024, 4096))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (14336, 4096)) | {"ffn_down": (4096, 14336)}
    layer |= dict.fromkeys(("attn_norm", "ffn_norm"), (4096,))
    shapes = dict.fromkeys(("token_embd", "output"), (49152, 4096)) | {"output_norm": (4096,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(32) for name, shape in layer.items()}
    favoured = [index for index in range(32) if index < 4 or index >= 28 or index % 3 == 0] * (kind == "Q4_K_M")
    wider = {"output.weight", *(f"blk.{index}.{name}.weight" for index in favoured for name in ("attn_v", "ffn_down"))}
    tensors = {
        f"{name}.weight": gguf_files.RandomWeights(shape, 0.01) if len(shape) > 1 else np.ones(shape)
        for name, shape in shapes.items()
    }
    usual, text = Type[kind.removesuffix("_M")], gguf_files.text_keys(model_folder(SMOL), "smollm")
    gguf_files.write(path, "llama", keys, tensors, lambda name: Type.Q6_K if name in wider else usual, text)
