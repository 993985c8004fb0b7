"""Adapters for tiny models, written by peft."""

import copy
import json

import gguf
import peft
import torch
from safetensors.torch import load_file

from tests import gguf_writer


def adapted(model, folder, seed=0, base=None, **options):
    """Saves a random adapter, and returns peft's model with it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    whole = peft.get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for parameter in whole.parameters():
            if parameter.requires_grad:
                parameter += 0.08 * torch.randn_like(parameter)
    whole.requires_grad_(False).save_pretrained(folder, save_embedding_layers=False)
    configure(folder, base_model_name_or_path=base and str(base))
    return whole


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_gguf(folder, config, path):
    """Of a Llama, as llama.cpp's converter writes it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, part = key.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        name = f"{names.get_name(module)}.weight"
        if part == "B":
            [tensor] = gguf_writer.converted(module, tensor, config, "llama").values()
        stored = tensor.T if part == "embedding_A" else tensor
        writer.add_tensor(f"{name}.lora_{part[-1].lower()}", stored.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
