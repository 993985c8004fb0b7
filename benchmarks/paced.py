"""The paper's regime, in simulated model time: the real engine, transport and child process over stand-in models.

A stand-in takes a fixed time for a pass, whatever its rows, and replays scores recorded from the real
pair. After a rejected token they are those along the target's text, as the draft's own were not recorded.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.recording import Scored, read_scored
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.engine.driver import Driver
from saguaro.engine.intake import Intake
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.kv.batch import POSITION, Batch, Span
from saguaro.launch.capacity import Capacity, make_pool
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.speculators import local_speculator
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Place
from saguaro.ops.cpu import CpuBackend
from saguaro.request import SamplingParams
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.remote import RemoteSpeculator
from saguaro.text.tokenizer import Tokenizer

VERIFY_S, DRAFT_STEP_S = 0.018, 0.0027
LOOKAHEAD, BUDGET = 5, 18
POOL_TOKENS = 65536
_PATH_VARIABLE = "PACED_RECORDING"  # how the child process finds the scores


class Replay:
    """The recording over a small vocabulary, since on a GPU the draw is part of the model's time.

    A text's prompt starts with its index, by which a stand-in knows it. Tokens that no text holds
    are never right, and share a few spare ids.
    """

    def __init__(self, recorded: list[Scored]) -> None:
        spare = len(recorded) + len(recorded[0].tokens[0])
        used = sorted({token for one in recorded for token in one.text.prompt + one.text.output})
        ids = {token: spare + index for index, token in enumerate(used)}
        self.vocab = spare + len(used)
        self.prompts = [[index, *map(ids.__getitem__, one.text.prompt)] for index, one in enumerate(recorded)]
        self.length = len(recorded[0].text.output)
        self.target, self.draft = np.full((2, len(recorded), self.length, self.vocab), -50, np.float32)
        for index, one in enumerate(recorded):
            for place, (tokens, logits) in enumerate(zip(one.tokens, one.logits, strict=True)):
                self.target[index, place, ids[one.text.output[place]]] = 0
                self.draft[index, place, [ids.get(t, len(recorded) + rank) for rank, t in enumerate(tokens)]] = logits


class PacedRunner:
    max_positions = 8192

    def __init__(self, replay: Replay, logits: np.ndarray, pass_s: float, backend: CpuBackend) -> None:
        self.backend, self.vocab, self.pool = backend, replay.vocab, make_pool(POOL_TOKENS, None)
        self._logits, self._pass_s = logits, pass_s
        self._starts = np.array([len(prompt) - 1 for prompt in replay.prompts])
        self._texts: dict[int, int] = {}  # by first page

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        batch = Batch.of(spans, self.pool.page_size)
        done_at = time.perf_counter() + self._pass_s
        self._texts |= {span.pages[0]: span.tokens[0] for span in spans if span.start == 0}
        texts = [self._texts.get(span.pages[0], 0) for span in spans for _ in range(span.outputs)]
        places = batch.rows[batch.outputs, POSITION] - self._starts[texts]
        logits = self._logits[texts, places.clip(0, self._logits.shape[1] - 1)]
        while time.perf_counter() < done_at:  # as a host thread spins for a GPU
            pass
        return logits

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        pass


class PacedDrafter(ModelDrafter):
    def __init__(self) -> None:
        replay = Replay(read_scored(Path(os.environ[_PATH_VARIABLE])))
        runner: Any = PacedRunner(replay, replay.draft, DRAFT_STEP_S, CpuBackend())
        super().__init__(runner, SharedNoise(), replay.vocab, BUDGET + 1)


def measure(path: Path, tokenizer: Tokenizer, mode: str, backup: str, batches: Sequence[int]) -> list[dict[str, Any]]:
    """Each figure is over the rounds in which the batch was full."""
    os.environ[_PATH_VARIABLE] = str(path)
    replay = Replay(read_scored(path))
    source = "benchmarks.paced:PacedDrafter"
    settings = Settings(
        "paced", source, backup=backup, lookahead=LOOKAHEAD, cache_budget=BUDGET, threads=1, draft_threads=1
    )
    layout = placement.side_by_side(settings, Hardware.detect(), ("cpu", "cpu"))
    capacity = Capacity(4096, max(batches), POOL_TOKENS, None)
    # The stand-in uses no device. Naming one gives the speculator a GPU's bite of prompt.
    setup = DraftSetup(settings, source, Place("cuda:0", 1, layout.draft.cpus), capacity, replay.vocab)
    runner: Any = PacedRunner(replay, replay.target, VERIFY_S, CpuBackend(1, layout.target.cpus))
    intake = Intake(tokenizer, runner.pool, replay.vocab, frozenset(), 4096, LOOKAHEAD * (mode != "ar"))
    points = []
    with local_speculator(replace(layout, mode=mode), setup) as speculator:
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        for batch in batches:
            engine = Engine(Scheduler(runner.pool, batch, 4096), Verifier(runner, SharedNoise()), speculator)
            engine.observers.append(recording := Recording())
            # Plain decoding takes the same time on any text. Larger batches go round the texts more than once.
            prompts = replay.prompts[:batch] if mode == "ar" else replay.prompts * (1 + batch // 4)
            params = SamplingParams(temperature=0, max_tokens=replay.length)
            list(Driver(engine).finished(intake.requests(prompts, [params] * len(prompts))))
            points.append({"mode": mode, "backup": backup, "batch": batch, **_figures(recording.at_batch(batch))})
    return points


def _figures(recording: Recording) -> dict[str, float | None]:
    outcomes = [one for round in recording.rounds for one in round.sequences]
    hits = [one.hit for one in outcomes if one.hit is not None]
    waited_steps = partial(filter, lambda step: step.kind == "draft")
    own_s = [
        round.end_s - round.start_s - VERIFY_S - DRAFT_STEP_S * len(list(waited_steps(round.draft_steps)))
        for round in recording.rounds
    ]
    return {
        "tokens_per_second": recording.tokens_per_second,
        "tokens_per_round": mean(one.accepted + 1 for one in outcomes),
        "hit_rate": mean(hits) if hits else None,
        "own_ms_mean": 1000 * mean(own_s),
        "own_ms_median": 1000 * median(own_s),
    }
