"""Checks every family's GGUF reader against llama.cpp: its converter writes the file, and both engines run it.
It also checks the tokenizers against the vocabularies and ids that llama.cpp tests itself with.

    python -m tests.families.against_llama_cpp SOURCE PYTHON

SOURCE is a checkout of llama.cpp, and PYTHON an interpreter that has llama-cpp-python built from it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.peers.divergence import their_logits
from saguaro.checkpoints.gguf.header import read_header
from saguaro.errors import ModelError
from saguaro.text.tokenizer import Tokenizer
from tests import tiny
from tests.families.cases import CASES, USUAL, YARN, logits_of, model_of, wrapped
from tests.families.test_logits import TINY_VISION, TOKENS
from tests.heads.oracles import Mtp
from tests.heads.test_logits import PROMPTS, TOLERANCE, errors, spied

# The converter knows only published tokenizers, so it is told that the model has none.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion
from conversion import base

def no_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

conversion.load_all_models()
for model in base.ModelBase._model_classes[base.ModelType.TEXT].values():
    if model.__name__ != "Mistral3Model":
        model.set_vocab = no_vocabulary
conversion.llama.LlamaModel.set_vocab = no_vocabulary
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def convert(source, case, folder):
    is_wrapped = case == "ministral3"
    tiny.save(
        wrapped(case, "mistral3", TINY_VISION | {"model_type": "pixtral"}) if is_wrapped else model_of(case), folder
    )
    if case.startswith("gemma3"):  # the converter wants the older name too
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"sliding_window_pattern": 6}))
    return run_converter(source, folder, folder / "m.gguf", *(["--no-mtp"] if case.startswith("qwen3.5") else []))


def run_converter(source, folder, path, *flags):
    options = ["--outtype", "f32", "--outfile", path, *flags]
    done = subprocess.run([sys.executable, "-c", CONVERT, source, folder, *options], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-1500:])
    return path


def mtp_agrees(source, case, folder):
    """Inside the model's file, and in one of its own."""
    oracle = Mtp(folder, case)
    saved, worst = Path(oracle.model), 0.0
    config = json.loads((saved / "config.json").read_text())
    (saved / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    run_converter(source, saved, folder / "mtp-apart.gguf", "--mtp")
    for name, flags in (("whole.gguf", []), ("apart.gguf", ["--no-mtp"])):
        oracle.model = str(run_converter(source, saved, folder / name, *flags))
        worst = max(worst, errors(oracle, spied(oracle, [PROMPTS])[1])[:, 0].max())
    print(f"{case:14} its MTP head is at most {worst:.1e} from transformers", flush=True)
    return worst < TOLERANCE


def tokenizers_agree(source):
    agree = True
    for inputs in sorted(Path(source, "models").glob("ggml-vocab-*.gguf.inp")):
        try:
            tokenizer = Tokenizer.load(read_header(inputs.with_suffix("")).metadata)
        except ModelError:
            continue  # a kind that we refuse
        texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")
        theirs = [list(map(int, line.split())) for line in inputs.with_suffix(".out").read_text().splitlines()]
        same = sum(
            tokenizer.encode(text, special_tokens=False) == ids for text, ids in zip(texts, theirs, strict=False)
        )
        print(f"{inputs.stem}: equal ids for {same} of {len(theirs)} texts", flush=True)
        agree &= same == len(theirs)
    return agree


def main(source, python, *cases):
    # llama.cpp rounds the ends of YaRN's ramp whatever the file says, which on a tiny ramp changes everything.
    CASES["gpt-oss"][1]["rope_parameters"] = YARN | {"truncate": True}
    failed = not tokenizers_agree(source)
    for case in cases or USUAL:
        if case == "mistral":
            continue  # llama.cpp's files do not record this family's window
        with tempfile.TemporaryDirectory() as folder:
            path, expected = convert(source, case, Path(folder)), logits_of(model_of(case), TOKENS)
            ours, theirs = tiny.all_logits(tiny.runner_for(path), TOKENS), their_logits(python, str(path), TOKENS)
        error = (ours - expected).abs().max()
        # llama.cpp keeps keys and values in float16, which now and then changes a row's experts.
        apart = torch.median((ours - theirs).norm(dim=1) / theirs.norm(dim=1))
        failed |= bool(error > 3e-4 or apart > 0.02)
        print(f"{case:14} at most {error:.1e} from transformers; typically {apart:.2%} from llama.cpp", flush=True)
        if case.startswith("qwen3.5"):
            with tempfile.TemporaryDirectory() as folder:
                failed |= not mtp_agrees(source, case, Path(folder))
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
