"""Random LoRA adapters, made and run by PEFT itself."""

import peft
import torch

from tests.djl_python.engine.models import load_reference


def save_adapter(folder, base_folder, seed=0, std=0.1, is_safetensors=True, **config):
    settings = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(load_reference(base_folder), peft.LoraConfig(**settings))
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, std=std)
    model.save_pretrained(folder, safe_serialization=is_safetensors)
    return folder


def with_peft(base_folder, adapter_folder):
    model = load_reference(base_folder)
    return peft.PeftModel.from_pretrained(model, adapter_folder) if adapter_folder else model
