"""Regenerates the paper's studies on a real pair of models, as plots and tables.

    python -m benchmarks.paper.studies --prompts a.jsonl b.jsonl ...

What the real models give is kept in --work, and used again. The timed studies, speeds and heads, always run anew.
--batches, --temperatures and --contestants pick some of their runs, and then nothing is plotted.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import msgspec
import xxhash

from benchmarks.paper import paced, plots
from benchmarks.paper.hit_rates import BUDGET, BUDGETS, CHAIN, decode_with, draft_along
from benchmarks.paper.recording import Pair, Scored, Text
from benchmarks.paper.stand_in import Latency, PacedRunner, Replay
from saguaro.checkpoints.sources import open_model
from saguaro.prompt_files.reader import read_prompts
from saguaro.sampling.rejection import Rejection
from saguaro.speculation.config import TreeConfig
from saguaro.text.tokenizer import Tokenizer

TEMPERATURES = (0.0, 0.7, 1.0)
SAGUARO_CS = (0.5, 0.2)
SHAPES = (CHAIN, TreeConfig.tree(7, 4), TreeConfig.tree(15, 5), TreeConfig.tree(31, 5), TreeConfig.tree(63, 6))
BATCHES = (1, 4, 16)

Points = list[dict[str, Any]]
Kept = TypeVar("Kept")


class Run(NamedTuple):
    name: str
    options: dict[str, Any]  # for `paced.measure`
    batches: tuple[int, ...] = (1,)
    temperature: float = 0.0


_FREE_SHAPES: dict[str, dict[str, Any]] = {
    "ssd": {"mode": "ssd"},
    "sd": {"mode": "sd"},
    "sd-shortcut": {"mode": "sd", "drafter": "steps", "copies": True},
}
PLOTTED = (
    *(Run(name, options, BATCHES) for name, options in _FREE_SHAPES.items()),
    Run("sd-chain-4", {"mode": "sd", "lookahead": 4}, BATCHES),
    Run("ar", {"mode": "ar"}, BATCHES),
)
SPEEDS = (
    *PLOTTED,
    *(Run(name, options, temperature=0.7) for name, options in _FREE_SHAPES.items()),
    Run("sd-steps", {"mode": "sd", "drafter": "steps"}, BATCHES),
)
# With a fixed budget a head always drafts ahead. Without one, the policy may have it wait for the target's states.
_LATE_SHARES = (1.0, 0.8, 0.6)
_HEAD_OPTIONS: dict[str, dict[str, Any]] = {
    "sd": {"mode": "sd"},
    **{f"ahead-{share}": {"mode": "ssd", "late_share": share, "cache_budget": 16} for share in _LATE_SHARES},
    **{f"ssd-{share}": {"mode": "ssd", "late_share": share} for share in _LATE_SHARES},
}
HEADS = tuple(
    Run(f"{drafter}-{name}", {"drafter": drafter, **options})
    for drafter in ("head", "block")
    for name, options in _HEAD_OPTIONS.items()
)


class Studies:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        each = -(-options.num_prompts // len(options.prompts))
        self._prompts = [prompt for file in options.prompts for prompt in read_prompts(file)[:each]]
        self._pair = cache(lambda: Pair.load(options.model, options.draft, CHAIN))
        self._check_work()

    def hit_rates(self) -> Points:
        runs = [(coupling, temperature, 1.0) for coupling in ("gumbel", "rejection") for temperature in TEMPERATURES]
        points = []
        for coupling, temperature, c in runs + [("rejection", 1.0, c) for c in SAGUARO_CS]:
            # When greedy, both couplings are the same test of equality.
            if coupling == "gumbel" or temperature == 0:
                found = self._along(temperature, CHAIN)
            else:
                found = self._kept(f"rejection-{temperature}-{c}", partial(self._rejecting, temperature, c), Points)
            where = {"coupling": coupling, "temperature": temperature, "c": c}
            points += [where | point for point in found if c == 1 or point["planner"] == "geometric"]
        return points

    def trees(self) -> Points:
        """Each shape with the real draft, and with its stand-in."""
        points = []
        for temperature in TEMPERATURES[:2]:
            for tree_config in SHAPES:
                for draft, found in (("real", self._along), ("stand-in", self._along_stand_in)):
                    where = {
                        "temperature": temperature,
                        "nodes": tree_config.nodes,
                        "depth": tree_config.depth,
                        "draft": draft,
                    }
                    points += [
                        where | one for one in found(temperature, tree_config) if one["planner"] == "probability"
                    ]
        return points

    def record(self) -> None:
        """Makes all that the timed studies replay."""
        for temperature in {run.temperature for run in (*SPEEDS, *HEADS)}:
            self._scores(temperature)

    def in_turns(self, runs: list[Run]) -> Points:
        """The contestants take turns, and each figure is the median of its turns."""
        turns = [[point for run in runs for point in self._paced(run)] for _ in range(self._options.turns)]
        points = []
        for alike in zip(*turns, strict=True):
            numbers = [key for key, value in alike[0].items() if isinstance(value, float)]
            points.append(alike[0] | {key: median(point[key] for point in alike) for key in numbers})
        return points

    def _check_work(self) -> None:
        """What is kept must have come from the same models and prompts."""
        options = self._options
        inputs = [options.model, options.draft, options.tokens, self._prompts]
        digest = xxhash.xxh3_64_hexdigest(repr(inputs).encode())
        if self._kept("inputs", lambda: digest, str) != digest:
            raise SystemExit(f"{options.work} was recorded with other models, prompts or --tokens; give another --work")

    def _kept(self, name: str, make: Callable[[], Kept], kind: type[Kept]) -> Kept:
        path = self._options.work / f"{name}.json"
        if not path.exists():
            print(f"Recording {name}", file=sys.stderr)
            path.write_bytes(msgspec.json.encode(make()))
        return msgspec.json.decode(path.read_bytes(), type=kind)

    def _texts(self, temperature: float) -> list[Text]:
        def record() -> list[Text]:
            return self._pair().generate(self._prompts, self._options.tokens, temperature)

        return self._kept(f"texts-{temperature}", record, list[Text])

    def _scores(self, temperature: float) -> list[Scored]:
        def record() -> list[Scored]:
            return [self._pair().score(text, max(BUDGETS) + 1) for text in self._texts(temperature)]

        return self._kept(f"scores-{temperature}", record, list[Scored])

    def _rejecting(self, temperature: float, c: float) -> Points:
        return decode_with(self._pair(), self._prompts, self._options.tokens, temperature, Rejection(c))

    def _along(self, temperature: float, tree_config: TreeConfig) -> Points:
        name = f"along-{temperature}-{tree_config.nodes}-{tree_config.depth}"
        return self._kept(name, lambda: draft_along(self._pair().draft, self._texts(temperature), tree_config), Points)

    def _along_stand_in(self, temperature: float, tree_config: TreeConfig) -> Points:
        scored = self._scores(temperature)
        replay = Replay(scored)
        sampling_params = [msgspec.structs.replace(one.text.sampling_params, end_ids=()) for one in scored]
        draft = PacedRunner(replay, replay.draft, Latency(0, 0))
        return draft_along(draft, list(map(Text, replay.prompts, replay.outputs, sampling_params)), tree_config)

    def _paced(self, run: Run) -> Points:
        self._scores(run.temperature)
        print(f"Timing {run.name} at temperature {run.temperature}", file=sys.stderr)
        tokenizer = Tokenizer.load(open_model(self._options.model).location)
        path = self._options.work / f"scores-{run.temperature}.json"
        return [{"name": run.name} | point for point in paced.measure(path, tokenizer, run.batches, **run.options)]


def picked(runs: tuple[Run, ...], options: argparse.Namespace) -> list[Run]:
    """A contestant that is named runs at any batch size that is given. The others keep to their own."""
    found = []
    for run in runs:
        if options.contestants and run.name not in options.contestants:
            continue
        if options.temperatures and run.temperature not in options.temperatures:
            continue
        batches = tuple(size for size in options.batches or run.batches if options.contestants or size in run.batches)
        if batches:
            found.append(run._replace(batches=batches))
    return found


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="each file gives its first few")
    parser.add_argument("--num-prompts", type=positive, default=16)
    parser.add_argument("--tokens", type=positive, default=104, help="for each prompt")
    parser.add_argument("--turns", type=positive, default=1, help="of each timed run")
    parser.add_argument("--work", type=Path, default=Path("build/studies"))
    parser.add_argument("--out", type=Path, default=Path("docs/plots"))
    parser.add_argument("--only", choices=["hit-rates", "trees", "recordings", "speeds", "heads"])
    names = list(dict.fromkeys(run.name for run in (*SPEEDS, *HEADS)))
    parser.add_argument("--contestants", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--batches", type=positive, nargs="+")
    parser.add_argument("--temperatures", type=float, nargs="+", choices=TEMPERATURES[:2])
    options = parser.parse_args()
    timed = {"speeds": SPEEDS, "heads": HEADS}.get(options.only)
    if timed and not picked(timed, options):
        parser.error(f"the study {options.only} has no such run")
    return options


def main() -> None:
    options = parse()
    for folder in (options.work, options.out):
        folder.mkdir(parents=True, exist_ok=True)

    studies, shown = Studies(options), []
    if options.only in (None, "hit-rates"):
        points = studies.hit_rates()
        plots.hit_rates(points, options.out)
        shown += [point for point in points if point["budget"] == BUDGET]
    if options.only in (None, "trees"):
        shown += [point for point in studies.trees() if point["budget"] in (BUDGET, max(BUDGETS))]
    if options.only == "recordings":
        studies.record()
    if options.only in (None, "speeds"):
        runs = picked(SPEEDS, options)
        points = studies.in_turns(runs)
        if tuple(runs) == SPEEDS:
            plotted = {(run.name, run.temperature) for run in PLOTTED}
            plots.speeds([point for point in points if (point["name"], point["temperature"]) in plotted], options.out)
        shown += points
    if options.only in (None, "heads"):
        shown += studies.in_turns(picked(HEADS, options))
    for point in shown:
        print(json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in point.items()}))


if __name__ == "__main__":
    main()
