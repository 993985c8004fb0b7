"""Regenerates the paper's studies on a real pair of models, as plots and tables.

    python -m benchmarks.studies --prompts a.jsonl b.jsonl ...

Each stage keeps its results in --work, and is skipped while they are there.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import paced, plots
from benchmarks.hit_rates import BUDGETS, LOOKAHEAD, Rounds, Unhurried, draft_along
from benchmarks.recording import Pair, Text
from saguaro.launch.drafting import PLANNERS
from saguaro.models.sources import open_model
from saguaro.sampling.rejection import Rejection
from saguaro.text.prompt_file import read_prompts
from saguaro.text.tokenizer import Tokenizer

TEMPERATURES = (0.0, 0.7, 1.0)
SAGUARO_CS = (0.5, 0.2)
BATCHES = (1, 2, 4, 8, 16)
BACKUPS = ("auto", "draft", "ngram", "random", "none")


class Studies:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        each = -(-options.num_prompts // len(options.prompts))
        self._prompts = [prompt for file in options.prompts for prompt in read_prompts(file)[:each]]
        self._pair = cache(lambda: Pair.load(options.model, options.draft, LOOKAHEAD))

    def _kept(self, name: str, make: Callable[[], Any], kind: Any = Any) -> Any:
        path = self._options.work / f"{name}.json"
        if not path.exists():
            print(f"Running {name}", flush=True)
            path.write_bytes(msgspec.json.encode(make()))
        return msgspec.json.decode(path.read_bytes(), type=kind)

    def _texts(self, temperature: float) -> list[Text]:
        def record() -> list[Text]:
            return self._pair().generate(self._prompts, self._options.tokens, temperature)

        return self._kept(f"texts-{temperature}", record, list[Text])

    def _rounds(self, coupling: str, temperature: float, c: float) -> Rounds:
        def run() -> Rounds:
            if coupling == "gumbel":
                return draft_along(self._pair(), self._texts(temperature))
            speculator = Unhurried(self._pair(), Rejection(c))
            self._pair().generate(self._prompts, self._options.tokens, temperature, speculator, Rejection(c))
            return Rounds(speculator.witness.rounds)

        if coupling == "rejection" and temperature == 0:  # both couplings are then the same test of equality
            return self._rounds("gumbel", temperature, c)
        return self._kept(f"rounds-{coupling}-{temperature}-{c}", run, Rounds)

    def hit_rates(self) -> list[dict[str, Any]]:
        runs = [(coupling, temperature, 1.0) for coupling in ("gumbel", "rejection") for temperature in TEMPERATURES]
        points = []
        for coupling, temperature, c in runs + [("rejection", 1.0, c) for c in SAGUARO_CS]:
            rounds = self._rounds(coupling, temperature, c)
            variants = [(name, budget) for name in PLANNERS for budget in BUDGETS] if c == 1 else [("geometric",)]
            points += [{"coupling": coupling, "temperature": temperature, "c": c, **rounds.point(*v)} for v in variants]
        return points

    def speeds(self) -> list[dict[str, Any]]:
        self._kept("scores", lambda: [self._pair().score(text, paced.BUDGET + 1) for text in self._texts(0.0)])
        tokenizer = Tokenizer.load(open_model(self._options.model).location)
        path = self._options.work / "scores.json"
        return [
            point
            for mode, backup in [("ar", "none"), ("sd", "none"), *(("ssd", backup) for backup in BACKUPS)]
            for point in self._kept(
                f"paced-{mode}-{backup}", lambda m=mode, b=backup: paced.measure(path, tokenizer, m, b, BATCHES)
            )
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="each file gives its first few")
    parser.add_argument("--num-prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=104, help="for each prompt")
    parser.add_argument("--work", type=Path, default=Path("build/studies"))
    parser.add_argument("--out", type=Path, default=Path("docs/plots"))
    parser.add_argument("--only", choices=["hit-rates", "speeds"])
    options = parser.parse_args()
    for folder in (options.work, options.out):
        folder.mkdir(parents=True, exist_ok=True)

    studies, shown = Studies(options), []
    if options.only != "speeds":
        points = studies.hit_rates()
        plots.hit_rates(points, options.out)
        shown += [point for point in points if point["budget"] == paced.BUDGET]
    if options.only != "hit-rates":
        points = studies.speeds()
        plots.speeds(points, options.out)
        shown += points
    for point in shown:
        print(json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in point.items()}))


if __name__ == "__main__":
    main()
