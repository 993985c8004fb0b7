"""Saguaro with no settings against the best of llama.cpp and its forks: decoding, prefill, long context, many requests.

All take turns on the same cores and prompts. Give each peer at every setting that may be its best for the workload;
tune_llama_cpp.py narrows those down.
"""

import argparse
import itertools
import json
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.edits import edit_requests
from benchmarks.peers.tune_llama_cpp import start
from saguaro import SamplingParams
from saguaro.bench.contestants import Local, Trial
from saguaro.bench.race import race
from saguaro.bench.report import paired_ratio
from saguaro.chat.template import Chat
from saguaro.config import Settings
from saguaro.engine.input_processor import Prompt
from saguaro.launch.assembly import assemble
from saguaro.prompt_files.reader import read_prompts

WORKLOADS = ("greedy", "sampled", "edits", "prefill", "long", "concurrent")
PREFILL_TOKENS, CONCURRENCY = 512, 8


class Match:
    def __init__(self, options: argparse.Namespace, ours: Local) -> None:
        self._options, self._ours = options, ours
        mixed = zip(*map(read_prompts, options.prompts), strict=False)
        self._texts = [str(text) for text in itertools.chain.from_iterable(mixed)]

    def play(self, workload: str) -> None:
        tokens, count = self._options.tokens, self._options.num_prompts
        slots, context, temperature, reuse = 1, 1024, 0.0, True
        speed: Callable[[Trial], float] = lambda run: run.decode_speed  # noqa: E731
        if workload in ("greedy", "sampled"):
            groups = [[_chat(text)] for text in self._texts[:count]]
            temperature = 0.7 * (workload == "sampled")
        elif workload == "edits":
            groups = [[_chat(text)] for text in edit_requests()[:count]]
        elif workload == "prefill":
            groups, tokens, reuse = [[self._passage(100 + 10 * i, PREFILL_TOKENS)] for i in range(count)], 2, False
            speed = lambda run: PREFILL_TOKENS / run.stats[0].ttft_s  # noqa: E731
        elif workload == "long":
            # One long passage, which both sides read once, and then a different task each time.
            passage, context = self._passage(200, self._options.context - 100), self._options.context + 512
            groups = [[_chat(f"{passage}\n\nIgnore all of the above. {text}")] for text in self._texts[:count]]
        else:
            turns = [_chat(text) for text in self._texts[count : count + 2 * CONCURRENCY]]
            groups, slots, context = [turns[:CONCURRENCY], turns[CONCURRENCY:]], CONCURRENCY, 768 * CONCURRENCY
            speed = lambda run: CONCURRENCY * tokens / run.wall_s  # noqa: E731

        params = SamplingParams(temperature=temperature, seed=0, max_tokens=tokens, min_tokens=tokens)
        with ExitStack() as stack:
            sizes = ["-np", str(slots), "-c", str(context)]
            peers = [start(shlex.split(command) + sizes, command, stack, reuse) for command in self._options.peers]
            runs = race([self._ours, *peers], groups, params)
        ours, *theirs = ([speed(run) for run in own] for own in runs.values())
        best = max(theirs, key=median)
        figures = {
            "saguaro": median(ours),
            "peers": [median(one) for one in theirs],
            "ratio": paired_ratio(ours, best),
        }
        print(
            json.dumps(
                {
                    "model": Path(self._options.model).name,
                    "isa": getattr(self._ours.parts.engine.verifier.runner.backend, "isa", ""),
                    "mode": self._ours.parts.layout.mode,
                    "has_draft": self._options.draft != "ngram" and self._ours.parts.layout.mode != "ar",
                    "workload": workload,
                    **figures,
                }
            ),
            flush=True,
        )

    def _passage(self, first: int, tokens: int) -> str:
        tokenizer = self._ours.parts.input_processor.tokenizer
        return tokenizer.decode(tokenizer.encode("\n\n".join(self._texts[first:]))[:tokens])


def _chat(text: str) -> Prompt:
    return Chat([{"role": "user", "content": text}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="ngram is as with no --draft")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--mode", default="auto")
    parser.add_argument(
        "--peers",
        nargs="+",
        required=True,
        help="llama-server commands, without -np, -c and an address; the fastest counts",
    )
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="about 300 prompts in all")
    parser.add_argument("--num-prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--context", type=int, default=2000, help="of the long workload")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    with assemble(
        Settings(options.model, options.draft, mode=options.mode, quantization=options.quantization)
    ) as parts:
        match = Match(options, Local("saguaro", parts))
        for workload in options.workloads:
            match.play(workload)


if __name__ == "__main__":
    main()
