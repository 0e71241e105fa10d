"""A trained chat model for when the Hub supplies neither of the small SmolLM2-Instruct models.

The language model inside SmolVLM-256M-Instruct is a fine-tune of SmolLM2-135M. It has the same layers, and with
SmolLM2's tokenizer and chat template it still answers questions and ends its turn.
"""

import json
import shutil
import tempfile
from pathlib import Path

SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def extract_language_model(vlm_folder, tokenizer_folder, target):
    """Write it to `target` as a Llama checkpoint. The folder appears whole or not at all."""
    from safetensors.torch import load_file, save_file

    config = json.loads((tokenizer_folder / "config.json").read_text())
    text_config = json.loads((vlm_folder / "config.json").read_text())["text_config"]
    config |= {key: text_config[key] for key in (*SHAPE, "rope_theta", "tie_word_embeddings")}
    end_of_turn = json.loads((vlm_folder / "added_tokens.json").read_text())["<end_of_utterance>"]

    tensors = {
        name.replace("text_model.", ""): tensor
        for name, tensor in load_file(vlm_folder / "model.safetensors").items()
        if name.startswith(("model.text_model.", "lm_head."))
    }
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][config["eos_token_id"]] = tensors[name][end_of_turn]
        tensors[name] = tensors[name][: config["vocab_size"]]  # the rest stand for parts of images

    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=target.parent))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        shutil.copy(tokenizer_folder / name, draft)
    (draft / "config.json").write_text(json.dumps(config))
    save_file(tensors, draft / "model.safetensors", {"format": "pt"})
    draft.rename(target)
