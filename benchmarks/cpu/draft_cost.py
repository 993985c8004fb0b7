"""Ways to make the draft cheaper: what each saves in a step, and how often it still guesses the target's token."""

import argparse
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.paper.formulas import tokens_per_round
from saguaro import LLM, SamplingParams
from saguaro.arrays import Flags, Ints
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.drafters.ngram.drafter import SURE
from saguaro.drafters.ngram.lookup import Lookup
from saguaro.drafters.ngram.replies import Replies
from saguaro.drafters.shortlist import Shortlist
from saguaro.kv.batch import SHORTLIST_RUN, Batch, Span
from saguaro.launch.capacity import make_pool
from saguaro.machine.hardware import Hardware
from saguaro.ops.cpu import CpuBackend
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


def shortlisted_guesses(runner: Runner, text: Text) -> Ints:
    logits = runner.forward([Span(text.prompt + text.output[:-1], 0, PAGES, len(text.output))])
    shortlist = Shortlist(runner.vocab)
    for end, row in enumerate(logits):
        if (runs := shortlist.follow(text.prompt + text.output[:end])) is not None:
            row[~runs.repeat(SHORTLIST_RUN)[: len(row)]] = -np.inf
    tokens: Ints = logits.argmax(-1)
    return tokens


def sure_copies(text: Text) -> list[int]:
    """At each position, what n-grams are sure of, or -1."""
    lookup, copies = Lookup(text.prompt, b"", Replies(0)), []
    for token in text.output:
        copies.append(next((own.token for own in lookup.continuations([]) if own.chance >= SURE), -1))
        lookup.advance([token])
    return copies


def step_s(runner: Runner, shortlist: Flags | None = None) -> float:
    start = time.perf_counter()
    runner.run(Batch.of([Span([1], 100, PAGES, 1)], runner.pool.page_size)._replace(shortlist=shortlist))
    return time.perf_counter() - start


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
    runners = {name: Runner(decoder, backend, make_pool(1024, None)) for name, decoder in decoders.items()}
    guessed = {name: np.concatenate([guesses(runner, text) for text in texts]) for name, runner in runners.items()}
    turns = [[step_s(runner) for runner in runners.values()] for _ in range(60)]
    steps = dict(zip(runners, map(median, zip(*turns, strict=True)), strict=True))

    name = "int5, n-grams where they are sure"
    copied = np.concatenate([sure_copies(text) for text in texts])
    guessed[name] = np.where(copied >= 0, copied, guessed["int5"])
    steps[name] = steps["int5"] * np.mean(copied < 0)  # at best: the model still has to read them
    name = "int5, a shortlist"
    guessed[name] = np.concatenate([shortlisted_guesses(runners["int5"], text) for text in texts])
    shortlist = Shortlist(runners["int5"].vocab).follow(texts[0].prompt + texts[0].output)
    pairs = [(step_s(runners["int5"], shortlist), step_s(runners["int5"])) for _ in range(200)]
    steps[name] = steps["int5"] * median(short_s / whole_s for short_s, whole_s in pairs)

    print(f"{'':40} step ms  right  predicted tokens/s at K = 4, for {options.verify_ms} ms a verification")
    for name, tokens in guessed.items():
        right = float(np.mean(tokens == truth))
        speeds = (f"{tokens_per_round(right, 4) / (ms / 1000 + 4 * steps[name]):6.1f}" for ms in options.verify_ms)
        print(f"{name:40} {1000 * steps[name]:7.2f} {right:6.3f}", *speeds)


if __name__ == "__main__":
    main()
