"""The host's own time for a round at batch 1, on the path that a GPU takes. It needs no GPU.

    python -m benchmarks.gpu.host_time

The real engine streams made-up texts through stand-in models that cost nothing. What the host does while it holds the
device is counted apart: the stand-ins' look-ups, and the calls of torch that would each launch a kernel.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.paper.recording import made_up
from benchmarks.paper.stand_in import Replay, ReplayRunner
from benchmarks.paper.stand_in_gpu import PacedGpu
from saguaro.arrays import Floats
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.drafters.rollout.drafter import RolloutDrafter
from saguaro.drafters.rollout.tree_builder import RolloutTreeBuilder
from saguaro.engine.driver import Driver
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.kv.batch import Batch
from saguaro.launch.drafting import num_candidates_of
from saguaro.machine.device import Cuda
from saguaro.ops.backend import Draws, Ranking
from saguaro.policy.search import tree_config_of
from saguaro.request import SamplingParams
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.proposer import Proposer
from saguaro.speculation.speculator import NoSpeculator, Speculator
from saguaro.text.tokenizer import Tokenizer

CASES: dict[str, dict[str, Any]] = {
    "ar": {"mode": "ar"},
    "sd, a chain of 5": {"mode": "sd", "lookahead": 5},
    "sd, 15 nodes 5 deep": {"mode": "sd", "lookahead": 5, "tree_nodes": 15},
    "sd, 63 nodes 8 deep": {"mode": "sd", "lookahead": 8, "tree_nodes": 63},
}


class FreeGpu(PacedGpu):
    held_s = 0.0

    @contextmanager
    def working(self) -> Iterator[None]:
        with super().working():
            start_s = time.perf_counter()
            yield
            self.held_s += time.perf_counter() - start_s

    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        with self.working():
            return super().draw(logits, draws, count)

    def choose_and_rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        with self.working():
            return super().choose_and_rank(logits, draws, count)


class FreeRunner(ReplayRunner):
    backend: FreeGpu

    def __init__(self, replay: Replay, logits: Floats) -> None:
        super().__init__(replay, FreeGpu(logits))

    def run(self, batch: Batch) -> Tensor:
        batch = self.prepare(batch)
        with self.backend.working():
            return torch.from_numpy(self.places_in_recording(batch))


def measure(replay: Replay, tokenizer: Tokenizer, temperature: float, **options: Any) -> dict[str, float]:
    """Each figure is a mean over a text's rounds. The fastest text shows the machine when nothing disturbs it."""
    settings = Settings("stand-in", "stand-in", **options)
    target, draft = FreeRunner(replay, replay.target), FreeRunner(replay, replay.draft)
    speculator: Speculator = NoSpeculator()
    tree_config = TreeConfig()
    if settings.mode == "sd":
        num_candidates = num_candidates_of(settings)
        drafter = RolloutDrafter(draft, replay.vocab, Cuda.max_rows, num_candidates)
        builder = partial(RolloutTreeBuilder, drafter=drafter, plans=False)
        speculator = InlineSpeculator(Proposer(drafter, num_candidates, make_builder=builder), Cuda.max_rows)
        tree_config = tree_config_of(settings)
    driver = Driver(Engine(Scheduler(target.pool, 1, Cuda.max_rows), Verifier(target, SharedNoise()), speculator))
    input_processor = InputProcessor(tokenizer, target.pool, replay.vocab, frozenset(), 4096, tree_config)
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=replay.length)

    own_ms, launches_ms = [], []
    for prompt, output in zip(replay.prompts, replay.outputs, strict=True):
        [request] = input_processor.requests([prompt], [params])
        target.backend.held_s = draft.backend.held_s = 0.0
        start_s = time.perf_counter()
        list(driver.pieces(request))
        total_s, held_s = time.perf_counter() - start_s, target.backend.held_s + draft.backend.held_s
        [sequence] = request.sequences
        if sequence.output != output:
            raise SystemExit("the engine did not give the recorded text")
        own_ms.append(1000 * (total_s - held_s) / sequence.stats.rounds)
        launches_ms.append(1000 * held_s / sequence.stats.rounds)
    figures = {"own_ms": median(own_ms), "fastest_own_ms": min(own_ms), "launches_ms": median(launches_ms)}
    return {name: round(ms, 2) for name, ms in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that has it")
    parser.add_argument("--tokens", type=int, default=512, help="in each text")
    options = parser.parse_args()
    tokenizer = Tokenizer.load(open_model(options.tokenizer).location)
    replay = Replay([made_up(seed, options.tokens) for seed in range(9)])
    for name, settings in CASES.items():
        for temperature in (0.0, 0.7):
            figures = measure(replay, tokenizer, temperature, **settings)
            print(json.dumps({"name": name, "temperature": temperature, **figures}))


if __name__ == "__main__":
    main()
