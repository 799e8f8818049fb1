"""Random PEFT adapters."""

import copy

import peft
import torch

from spanwise import LoRARequest


def save_adapter(model, folder, config=None, seed=0, **options):
    """Gives a request for it, and the tuned model."""
    torch.manual_seed(seed)
    lora = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    tuned = peft.get_peft_model(copy.deepcopy(model), config or peft.LoraConfig(**lora | options))
    tuned.eval().requires_grad_(False).save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, 1, folder), tuned


def save_trained(model, folder, config=None, seed=0, saving=None, **options):
    """Moves all that PEFT would train. Gives a request for it, and the model that PEFT loads from what it saved."""
    torch.manual_seed(seed)
    lora = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]}
    tuned = peft.get_peft_model(copy.deepcopy(model), config or peft.LoraConfig(**lora | options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    tuned.save_pretrained(folder, **saving or {})
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
    return LoRARequest(folder.name, 1, folder), loaded.eval().requires_grad_(False)
