"""Ways to make the draft cheaper: what each saves in a step, and how often it still guesses the target's token."""

import argparse
import time
from copy import copy
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, cast

import numpy as np

from benchmarks.paper.formulas import tokens_per_round
from saguaro import LLM, SamplingParams
from saguaro.arrays import Ints
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.drafters.ngram import longest_match
from saguaro.drafters.shortcut import SURE_MATCH
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.machine.hardware import Hardware
from saguaro.models.blocks.weights import EMBEDDING, HEAD
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.quantize import quantize
from saguaro.prompt_files.reader import read_prompts
from saguaro.runtime.runner import Runner

PAGES = list(range(64))


class Text(NamedTuple):
    prompt: list[int]
    output: list[int]


def greedy_replies(target: str, files: list[Path], each: int) -> list[Text]:
    chats = [[{"role": "user", "content": prompt}] for file in files for prompt in read_prompts(file)[:each]]
    with LLM(target) as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=96))
    return [Text(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


def guesses(runner: Runner, text: Text) -> Ints:
    tokens: Ints = runner.forward([Span(text.prompt + text.output[:-1], 0, PAGES, len(text.output))]).argmax(-1)
    return tokens


def step_s(runner: Runner) -> float:
    start = time.perf_counter()
    runner.forward([Span([1], 100, PAGES, 1)])
    return time.perf_counter() - start


def with_head(checkpoint: Checkpoint, head: QuantizedBlocks) -> Checkpoint:
    """A copy of the checkpoint that answers as if it had this output matrix."""
    changed: Any = copy(checkpoint)
    changed.has_own_head = lambda: True
    changed.is_worth_caching = False
    changed.quantized_encodings = lambda: {HEAD: head.encoding}
    changed.tensor = lambda name, *part: head if name == HEAD else checkpoint.tensor(name, *part)
    return cast(Checkpoint, changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="four of each file are used")
    parser.add_argument("--verify-ms", type=float, nargs="+", default=[120, 40], help="for the predicted speed")
    options = parser.parse_args()

    texts, checkpoint = greedy_replies(options.target, options.prompts, 4), open_model(options.draft)
    truth, backend = np.concatenate([text.output for text in texts]), CpuBackend(Hardware.detect().usable)
    decoders = {
        name: load_decoder(checkpoint, backend, Precision(quantization=name))
        for name in ("none", "int8", "int5", "int4")
    }
    table = checkpoint.tensor(EMBEDDING)
    if isinstance(table, QuantizedBlocks):
        raise SystemExit("the draft is quantised already; give one with 16-bit weights")
    heads = {"int4 head": quantize(table, 4), "first half of the vocabulary": quantize(table[: len(table) // 2], 8)}
    for name, head in heads.items():
        decoders[f"int8, {name}"] = load_decoder(with_head(checkpoint, head), backend, Precision(quantization="int8"))
    runners = {name: Runner(decoder, backend, make_pool(1024, None)) for name, decoder in decoders.items()}
    guessed = {name: np.concatenate([guesses(runner, text) for text in texts]) for name, runner in runners.items()}
    turns = [[step_s(runner) for runner in runners.values()] for _ in range(60)]
    steps = dict(zip(runners, map(median, zip(*turns, strict=True)), strict=True))

    histories = [text.prompt + text.output[:end] for text in texts for end in range(len(text.output))]
    copied, lengths = np.array([longest_match("".join(map(chr, tokens))) for tokens in histories]).T
    for least in (3, SURE_MATCH):
        name = f"int5, n-gram where {least} tokens match"
        guessed[name] = np.where(lengths >= least, copied, guessed["int5"])
        steps[name] = steps["int5"] * np.mean(lengths < least)  # at best: the model still has to read them

    print(f"{'':40} step ms  right  predicted tokens/s at K = 4, for {options.verify_ms} ms a verification")
    for name, tokens in guessed.items():
        right = float(np.mean(tokens == truth))
        speeds = (f"{tokens_per_round(right, 4) / (ms / 1000 + 4 * steps[name]):6.1f}" for ms in options.verify_ms)
        print(f"{name:40} {1000 * steps[name]:7.2f} {right:6.3f}", *speeds)


if __name__ == "__main__":
    main()
