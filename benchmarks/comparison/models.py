"""The checkpoints that are compared."""

import shutil

from tests.support import SMOL, model_folder

RANDOM = "random-1b"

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


def find_checkpoint(model, scratch):
    if model != RANDOM:
        return model_folder(model)
    if not ((folder := scratch / RANDOM) / "tokenizer.json").exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.LlamaConfig(**_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(model_folder(SMOL) / name, folder)
    return folder
