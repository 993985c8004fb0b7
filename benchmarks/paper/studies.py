"""Regenerates the paper's studies on a real pair of models, as plots and tables.

    python -m benchmarks.paper.studies --prompts a.jsonl b.jsonl ...

Each stage keeps its results in --work, and is skipped while they are there.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from benchmarks.paper import paced, plots
from benchmarks.paper.hit_rates import BUDGET, BUDGETS, CHAIN, decode_with, draft_along
from benchmarks.paper.recording import Pair, Scored, Text
from benchmarks.paper.stand_in import Latency, PacedBackend, PacedRunner, Replay
from saguaro.checkpoints.sources import open_model
from saguaro.sampling.rejection import Rejection
from saguaro.speculation.config import TreeConfig
from saguaro.text.prompt_file import read_prompts
from saguaro.text.tokenizer import Tokenizer

TEMPERATURES = (0.0, 0.7, 1.0)
SAGUARO_CS = (0.5, 0.2)
SHAPES = (CHAIN, TreeConfig.tree(7, 4), TreeConfig.tree(15, 5), TreeConfig.tree(31, 5), TreeConfig.tree(63, 6))
BATCHES = (1, 2, 4, 8, 16)
# Beside the free shape, sd gets the fixed chains and trees that come nearest to it.
CONTESTANTS: dict[str, dict[str, Any]] = {
    "ssd": {"mode": "ssd"},
    "sd": {"mode": "sd"},
    "sd, chain of 4": {"mode": "sd", "lookahead": 4},
    "ar": {"mode": "ar"},
}
OTHER_SHAPES: dict[str, dict[str, Any]] = {
    **{f"sd, chain of {depth}": {"mode": "sd", "lookahead": depth} for depth in (3, 5)},
    **{f"sd, {n} nodes, depth {d}": {"mode": "sd", "tree_nodes": n, "lookahead": d} for n, d in ((15, 5), (63, 6))},
}
# With a fixed budget a head always drafts ahead. Without one, the policy may have it wait for the target's states.
HEADS: dict[str, dict[str, Any]] = {
    f"{drafter}, {name}": {"drafter": drafter, **options}
    for drafter in ("head", "block")
    for name, options in {
        "sd": {"mode": "sd"},
        **{f"ahead, keeps {kept}": {"mode": "ssd", "late_share": kept, "cache_budget": 16} for kept in (1.0, 0.8, 0.6)},
        **{f"ssd, keeps {kept}": {"mode": "ssd", "late_share": kept} for kept in (1.0, 0.8, 0.6)},
    }.items()
}

Points = list[dict[str, Any]]


class Studies:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        each = -(-options.num_prompts // len(options.prompts))
        self._prompts = [prompt for file in options.prompts for prompt in read_prompts(file)[:each]]
        self._pair = cache(lambda: Pair.load(options.model, options.draft, CHAIN))

    def hit_rates(self) -> Points:
        runs = [(coupling, temperature, 1.0) for coupling in ("gumbel", "rejection") for temperature in TEMPERATURES]
        points = []
        for coupling, temperature, c in runs + [("rejection", 1.0, c) for c in SAGUARO_CS]:
            # When greedy, both couplings are the same test of equality.
            if coupling == "gumbel" or temperature == 0:
                found = self._along(temperature, CHAIN)
            else:
                found = self._kept(f"rejection-{temperature}-{c}", partial(self._rejecting, temperature, c))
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

    def speeds(self) -> Points:
        runs = [(name, 0.0, BATCHES, 1.0) for name in CONTESTANTS]
        runs += [("ssd", 0.7, BATCHES, 1.0), ("sd", 0.7, BATCHES, 1.0), ("sd, chain of 4", 0.7, (1,), 1.0)]
        runs += [("ssd", 0.0, (16,), 1.1), *((name, 0.0, (1, 16), 1.0) for name in OTHER_SHAPES)]
        return self._in_turns(runs)

    def heads(self) -> Points:
        return self._in_turns([(name, 0.0, (1,), 1.0) for name in HEADS])

    def _in_turns(self, runs: list[tuple[str, float, tuple[int, ...], float]]) -> Points:
        """The contestants take turns, and each figure is the median of its turns."""
        turns = [[self._paced(turn, *run) for run in runs] for turn in range(self._options.turns)]
        points = []
        for alike in zip(*([point for run in turn for point in run] for turn in turns), strict=True):
            numbers = [key for key, value in alike[0].items() if isinstance(value, float)]
            points.append(alike[0] | {key: median(point[key] for point in alike) for key in numbers})
        return points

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

    def _scores(self, temperature: float) -> list[Scored]:
        def record() -> list[Scored]:
            return [self._pair().score(text, max(BUDGETS) + 1) for text in self._texts(temperature)]

        return self._kept(f"scores-{temperature}", record, list[Scored])

    def _rejecting(self, temperature: float, c: float) -> Points:
        return decode_with(self._pair(), self._prompts, self._options.tokens, temperature, Rejection(c))

    def _along(self, temperature: float, tree_config: TreeConfig) -> Points:
        name = f"along-{temperature}-{tree_config.nodes}-{tree_config.depth}"
        return self._kept(name, lambda: draft_along(self._pair().draft, self._texts(temperature), tree_config))

    def _along_stand_in(self, temperature: float, tree_config: TreeConfig) -> Points:
        scored = self._scores(temperature)
        replay = Replay(scored)
        sampling_params = [msgspec.structs.replace(one.text.sampling_params, end_ids=()) for one in scored]
        draft = PacedRunner(replay, replay.draft, Latency(0, 0), PacedBackend())
        return draft_along(draft, list(map(Text, replay.prompts, replay.outputs, sampling_params)), tree_config)

    def _paced(self, turn: int, name: str, temperature: float, batches: tuple[int, ...], penalty: float) -> Points:
        def run() -> Points:
            self._scores(temperature)
            tokenizer = Tokenizer.load(open_model(self._options.model).location)
            path = self._options.work / f"scores-{temperature}.json"
            found = paced.measure(path, tokenizer, batches, penalty, **(CONTESTANTS | OTHER_SHAPES | HEADS)[name])
            return [{"name": name} | point for point in found]

        return self._kept(f"paced-{name}-{temperature}-{penalty}-{turn}", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="each file gives its first few")
    parser.add_argument("--num-prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=104, help="for each prompt")
    parser.add_argument("--turns", type=int, default=1, help="of each timed run")
    parser.add_argument("--work", type=Path, default=Path("build/studies"))
    parser.add_argument("--out", type=Path, default=Path("docs/plots"))
    parser.add_argument("--only", choices=["hit-rates", "trees", "speeds", "heads"])
    options = parser.parse_args()
    for folder in (options.work, options.out):
        folder.mkdir(parents=True, exist_ok=True)

    studies, shown = Studies(options), []
    if options.only in (None, "hit-rates"):
        points = studies.hit_rates()
        plots.hit_rates(points, options.out)
        shown += [point for point in points if point["budget"] == BUDGET]
    if options.only in (None, "trees"):
        shown += [point for point in studies.trees() if point["budget"] in (BUDGET, max(BUDGETS))]
    if options.only in (None, "speeds"):
        points = studies.speeds()
        is_plotted = [one["name"] in CONTESTANTS and (one["temperature"], one["penalty"]) == (0, 1) for one in points]
        plots.speeds([point for point, plotted in zip(points, is_plotted, strict=True) if plotted], options.out)
        shown += points
    if options.only in (None, "heads"):
        shown += studies.heads()
    for point in shown:
        print(json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in point.items()}))


if __name__ == "__main__":
    main()
