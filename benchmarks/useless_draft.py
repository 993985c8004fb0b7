"""Writes a draft that costs as much as a real one and is never right: MODEL FOLDER. Its embedding is shuffled."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from saguaro.models.architecture import EMBEDDING
from saguaro.models.sources import open_model

checkpoint, folder = open_model(sys.argv[1]), Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
tensors = {name: checkpoint.tensor(name) for name in checkpoint.architecture.tensors()}
order = torch.randperm(checkpoint.architecture.vocab, generator=torch.Generator().manual_seed(0))
save_file(tensors | {EMBEDDING: tensors[EMBEDDING][order]}, folder / "model.safetensors")
for name in ("config.json", "tokenizer.json"):
    shutil.copyfile(checkpoint.location / name, folder / name)
