"""Converts each tiny tower and an adapter with llama.cpp's own converters, and compares them with their originals.

python -m tests.vision.against_llama_cpp SOURCE, where SOURCE is a checkout of llama.cpp.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from saguaro.checkpoints.sources import open_model
from saguaro.checkpoints.towers import GgufTower
from saguaro.vision.tower import Tower
from tests import tiny
from tests.adapters.test_against_peft import check
from tests.adapters.writing import adapted
from tests.models.test_gguf import write
from tests.vision.models import CASES, picture, seeing


def convert(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments, "--outtype", "f32"], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-1500:])


def name_as_published(file):
    """transformers saves Gemma 3's tower without the `vision_model` that the published files have."""
    tensors = load_file(file)
    save_file({name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}, file)


def tower_agrees(source, case, folder):
    seeing(case).save(folder)
    if case == "gemma3":
        name_as_published(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if case == "gemma4 unified":  # the converter wants one for sound too
        config["audio_config"] = {"audio_embed_dim": 8}
    (folder / "config.json").write_text(json.dumps(config))
    convert(source / "convert_hf_to_gguf.py", folder, "--mmproj", "--outfile", folder / "mmproj.gguf")
    original = Tower(open_model(str(folder)), None, "cpu", False)
    # Only the tower is compared, so the text model stays the folder's.
    checkpoint = open_model(str(folder))
    checkpoint.location = folder / "mmproj.gguf"
    checkpoint.tower = GgufTower(checkpoint.location)
    converted = Tower(checkpoint, checkpoint.location, "cpu", False)
    pixels, layout = original.process(picture(0))
    np.testing.assert_allclose(converted.features(pixels), original.features(pixels), atol=2e-2, rtol=0)
    assert converted.rules.sees_ahead == original.rules.sees_ahead
    # Those tiny models have fewer tokens for an image than a file can say.
    assert case in ("gemma4 unified", "qwen3-vl", "qwen3.5") or converted.process(picture(0))[1] == layout


def adapter_agrees(source, folder):
    model = tiny.random_model()
    base = tiny.save(model, folder / "base")
    whole = adapted(model, folder, target_modules=["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"])
    convert(source / "convert_lora_to_gguf.py", folder, "--base", base, "--outfile", folder / "lora.gguf")
    check(whole, write(model, folder / "base.gguf"), lora=folder / "lora.gguf")


def main(source, *cases):
    for case in cases or [*CASES, "adapter"]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SAGUARO_CACHE_DIR"] = f"{folder}/cache"
            if case == "adapter":
                adapter_agrees(Path(source), Path(folder))
            else:
                tower_agrees(Path(source), case, Path(folder))
        print(f"{case}: agrees")


if __name__ == "__main__":
    main(*sys.argv[1:])
