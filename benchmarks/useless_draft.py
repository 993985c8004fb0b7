"""Writes a draft that costs as much as a real one and is never right: MODEL FOLDER. Its embedding is shuffled."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from saguaro.models.blocks.weights import EMBEDDING
from saguaro.models.files import weight_files
from saguaro.models.sources import open_model

checkpoint, folder = open_model(sys.argv[1]), Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
embedding = checkpoint.stored_name(EMBEDDING)
tensors = {
    key: x for name in weight_files(checkpoint.location) for key, x in load_file(checkpoint.location / name).items()
}
order = torch.randperm(checkpoint.architecture.vocab, generator=torch.Generator().manual_seed(0))
save_file(tensors | {embedding: tensors[embedding][order]}, folder / "model.safetensors")
for name in ("config.json", "tokenizer.json"):
    shutil.copyfile(checkpoint.location / name, folder / name)
