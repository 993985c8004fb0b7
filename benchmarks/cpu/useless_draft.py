"""Writes a draft that costs as much as a real one and is never right, by shuffling its embedding."""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from saguaro.checkpoints.files import weight_files
from saguaro.checkpoints.folder import FolderCheckpoint
from saguaro.checkpoints.sources import open_model
from saguaro.models.blocks.weights import EMBEDDING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    checkpoint = open_model(options.model)
    assert isinstance(checkpoint, FolderCheckpoint)
    embedding = checkpoint.fetch_index().expected(EMBEDDING).key
    tensors: dict[str, torch.Tensor] = {}
    for name in weight_files(checkpoint.location):
        tensors |= load_file(checkpoint.location / name)
    order = torch.randperm(checkpoint.architecture.vocab, generator=torch.Generator().manual_seed(0))
    tensors[embedding] = tensors[embedding][order]

    options.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, options.folder / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(checkpoint.location / name, options.folder / name)


if __name__ == "__main__":
    main()
