"""Adapters made and run by PEFT."""

import peft
import torch

from tests.support.oracle import Oracle

TEXT_LAYERS = r".*(text_model|language_model).*_proj"


def adapter(base, folder, targets=TEXT_LAYERS, seed=0, **options):
    """Saves a random adapter, and returns the oracle that has it on."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"target_modules": targets, "r": 4, "lora_alpha": 6} | options)
    model = peft.get_peft_model(Oracle(base).model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return Oracle(base, peft.PeftModel.from_pretrained(Oracle(base).model, folder))
