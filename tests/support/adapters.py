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
