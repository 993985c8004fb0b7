"""The paper's regime, in simulated model time: the real engine, transport and child process over stand-in models."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.recording import read_scored
from benchmarks.stand_in import DRAFT_STEP, POOL_TOKENS, VERIFY, PacedBackend, PacedRunner, Replay
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.engine.driver import Driver
from saguaro.engine.intake import Intake
from saguaro.engine.loop import Engine
from saguaro.engine.policy import Policy
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.launch.capacity import GPU_ROWS, Capacity
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.speculators import local_speculator
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Place
from saguaro.request import SamplingParams
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.remote import RemoteSpeculator
from saguaro.text.tokenizer import Tokenizer
from saguaro.theory.search import proposal_shape
from saguaro.theory.trees import Shape
from saguaro.tuning import probe

_PATH_VARIABLE = "PACED_RECORDING"  # how the child process finds the scores


class PacedDrafter(ModelDrafter):
    def __init__(self) -> None:
        replay = Replay(read_scored(Path(os.environ[_PATH_VARIABLE])))
        runner = PacedRunner(replay, replay.draft, DRAFT_STEP, PacedBackend())
        super().__init__(runner, SharedNoise(), replay.vocab, GPU_ROWS)


def measure(
    path: Path, tokenizer: Tokenizer, batches: Sequence[int], penalty: float = 1.0, **options: Any
) -> list[dict[str, Any]]:
    """`options` are settings of the engine. Each figure is over the rounds in which the batch was full."""
    os.environ[_PATH_VARIABLE] = str(path)
    recorded = read_scored(path)
    replay, source = Replay(recorded), "benchmarks.paced:PacedDrafter"
    settings = Settings("paced", source, threads=1, draft_threads=1, **options)
    layout = placement.side_by_side(settings, Hardware.detect(), ("cpu", "cpu"))
    # The stand-in uses no device. Naming one gives the speculator a GPU's bite of prompt.
    place, capacity = Place("cuda:0", 1, layout.draft.cpus), Capacity(4096, max(batches), POOL_TOKENS, None, GPU_ROWS)
    target = PacedRunner(replay, replay.target, VERIFY, PacedBackend())
    costs = probe.measure(target, PacedRunner(replay, replay.draft, DRAFT_STEP, PacedBackend()), False).costs()
    shape = Shape() if settings.mode == "ar" else proposal_shape(settings)
    intake = Intake(tokenizer, target.pool, replay.vocab, frozenset(), 4096, shape)
    temperature = recorded[0].text.rules.temperature
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=replay.length, repetition_penalty=penalty)
    points = []
    setup = DraftSetup(settings, source, place, capacity, replay.vocab)
    with local_speculator(replace(layout, mode=settings.mode), setup) as speculator:
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        for batch in batches:
            scheduler = Scheduler(target.pool, batch, GPU_ROWS)
            engine = Engine(scheduler, Verifier(target, SharedNoise()), speculator, Policy(costs))
            engine.observers.append(recording := Recording())
            # Plain decoding takes the same time on any text. Larger batches go round the texts more than once.
            texts = list(range(batch)) if settings.mode == "ar" else list(range(len(recorded))) * (1 + batch // 2)
            requests = intake.requests([replay.prompts[text] for text in texts], [params] * len(texts))
            list(Driver(engine).finished(requests))
            if [request.sequences[0].output for request in requests] != [replay.outputs[text] for text in texts]:
                raise SystemExit("the engine did not give the recorded text")
            where = {**options, "temperature": temperature, "penalty": penalty, "batch": batch}
            points.append(where | _figures(recording.at_batch(batch)))
    return points


def _figures(recording: Recording) -> dict[str, float | None]:
    rounds = recording.rounds
    outcomes = [one for round in rounds for one in round.sequences]
    # The engine's own time: all of a round in which the verifier waited for neither model.
    own_s, speculators_s = [], []
    for round in rounds:
        steps = [step for step in round.draft_steps if step.kind != "backup"]
        waited_s = sum(min(DRAFT_STEP(step.rows), max(0.0, step.end_s - round.asked_s)) for step in steps)
        own_s.append(round.end_s - round.start_s - VERIFY(round.rows) - waited_s)
        speculators_s.append(sum(step.seconds - DRAFT_STEP(step.rows) for step in steps))
    return {
        "tokens_per_second": recording.tokens_per_second,
        "tokens_per_round": fmean(one.accepted + 1 for one in outcomes),
        "nodes": fmean(one.drafted for one in outcomes),
        "budget": fmean(round.budget for round in rounds),
        "hit_rate": fmean(recording.hits) if recording.hits else None,
        "own_ms": 1000 * fmean(own_s),
        "draft_steps_own_ms": 1000 * fmean(speculators_s),
    }
