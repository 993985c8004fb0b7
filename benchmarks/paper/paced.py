"""The paper's regime, in simulated model time: the real engine, transport and child process over stand-in models."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.paper import stand_in_heads as heads
from benchmarks.paper.recording import read_scored
from benchmarks.paper.stand_in import DRAFT_STEP, POOL_TOKENS, VERIFY, PacedBackend, PacedRunner, Replay
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.drafters.heads.block import BlockDrafter
from saguaro.drafters.heads.stepping import SteppingDrafter
from saguaro.drafters.model import ModelDrafter
from saguaro.engine.driver import Driver
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.launch.capacity import Capacity
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.speculators import SpeculatorKind, local_speculator
from saguaro.machine import placement
from saguaro.machine.device import Cuda
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import ON_CPU, Placement
from saguaro.policy.forecast import USUAL_LATE_SHARE, USUAL_PICK_S, Costs
from saguaro.policy.policy import Policy
from saguaro.policy.search import tree_config_of
from saguaro.request import SamplingParams
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.config import TreeConfig
from saguaro.text.tokenizer import Tokenizer
from saguaro.theory.curves import Curve
from saguaro.transport.remote import RemoteSpeculator
from saguaro.tuning import probe

_PATH_VARIABLE = "PACED_RECORDING"  # how the child process finds the scores


class PacedDrafter(ModelDrafter):
    def __init__(self) -> None:
        replay = _replay()
        runner = PacedRunner(replay, replay.draft, DRAFT_STEP, PacedBackend())
        super().__init__(runner, SharedNoise(), replay.vocab, Cuda.max_rows)


class PacedHeadDrafter(heads.LosesWhenLate, SteppingDrafter):
    def __init__(self) -> None:
        runner = heads.PacedHead(_replay())
        super().__init__(runner, SharedNoise(), runner.vocab, Cuda.max_rows)


class PacedBlockDrafter(heads.LosesWhenLate, BlockDrafter):
    def __init__(self) -> None:
        runner = heads.PacedBlocks(_replay())
        super().__init__(runner, SharedNoise(), runner.vocab, Cuda.max_rows)


_SPECULATORS = {"ar": SpeculatorKind.NONE, "sd": SpeculatorKind.INLINE, "ssd": SpeculatorKind.PROCESS}
_DRAFTERS = {"model": PacedDrafter, "head": PacedHeadDrafter, "block": PacedBlockDrafter}


def _replay() -> Replay:
    return Replay(read_scored(Path(os.environ[_PATH_VARIABLE])))


def _target_and_costs(replay: Replay, drafter: str) -> tuple[PacedRunner, Costs]:
    """The costs are those that the probe would give the policy."""
    plain = PacedRunner(replay, replay.target, VERIFY, PacedBackend())
    costs = probe.measure(plain, PacedRunner(replay, replay.draft, DRAFT_STEP, PacedBackend()), False).costs()
    if drafter == "head":
        draft_s = Curve({rows: heads.HEAD_STEP(rows) for rows in probe.DRAFT_ROWS})
        return heads.TargetWithStates(replay, VERIFY, heads.HEAD_AUX_LAYERS), replace(costs, draft_s=draft_s)
    if drafter == "block":
        draft_s = Curve({blocks: heads.BLOCK_PASS(blocks * heads.BLOCK_SIZE) for blocks in probe.DRAFT_ROWS})
        costs = replace(costs, draft_s=draft_s, pick_s=USUAL_PICK_S)
        return heads.TargetWithStates(replay, VERIFY, heads.BLOCK_AUX_LAYERS), costs
    return plain, costs


def measure(
    path: Path,
    tokenizer: Tokenizer,
    batches: Sequence[int],
    penalty: float = 1.0,
    drafter: str = "model",
    late_share: float = USUAL_LATE_SHARE,
    **options: Any,
) -> list[dict[str, Any]]:
    """`options` are settings of the engine. Each figure is over the rounds in which the batch was full."""
    os.environ[_PATH_VARIABLE], os.environ[heads.LATE_SHARE_VARIABLE] = str(path), str(late_share)
    recorded = read_scored(path)
    replay, source = Replay(recorded), f"benchmarks.paper.paced:{_DRAFTERS[drafter].__name__}"
    settings = Settings("paced", source, threads=1, draft_threads=1, **options)
    layout = placement.side_by_side(settings, Hardware.detect(), ON_CPU)
    # The stand-in uses no device. Naming one gives the speculator a GPU's bite of prompt.
    place, capacity = (
        Placement("cuda:0", 1, layout.draft.cpus),
        Capacity(4096, max(batches), POOL_TOKENS, None, Cuda.max_rows),
    )
    target, costs = _target_and_costs(replay, drafter)
    tree_config = TreeConfig() if settings.mode == "ar" else tree_config_of(settings)
    input_processor = InputProcessor(tokenizer, target.pool, replay.vocab, frozenset(), 4096, tree_config)
    temperature = recorded[0].text.sampling_params.temperature
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=replay.length, repetition_penalty=penalty)
    points = []
    setup = DraftSetup(settings, source, place, capacity, replay.vocab)
    with local_speculator(_SPECULATORS[settings.mode], setup) as speculator:
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        for batch in batches:
            scheduler = Scheduler(target.pool, batch, Cuda.max_rows)
            engine = Engine(scheduler, Verifier(target, SharedNoise()), speculator, Policy(costs))
            engine.observers.append(recording := Recording())
            # Plain decoding takes the same time on any text. Larger batches go round the texts more than once.
            texts = list(range(batch)) if settings.mode == "ar" else list(range(len(recorded))) * (1 + batch // 2)
            requests = input_processor.requests([replay.prompts[text] for text in texts], [params] * len(texts))
            list(Driver(engine).finished(requests))
            if [request.sequences[0].output for request in requests] != [replay.outputs[text] for text in texts]:
                raise SystemExit("the engine did not give the recorded text")
            where = {**options, "temperature": temperature, "penalty": penalty, "batch": batch}
            full = recording.at_batch(batch)
            points.append(where | _figures(full) | (_own_times(full) if drafter == "model" else {}))
    return points


def _figures(recording: Recording) -> dict[str, float | None]:
    rounds = recording.rounds
    outcomes = [one for round in rounds for one in round.sequences]
    return {
        "tokens_per_second": recording.tokens_per_second,
        "tokens_per_round": fmean(one.accepted + 1 for one in outcomes),
        "nodes": fmean(one.drafted for one in outcomes),
        "budget": fmean(round.budget for round in rounds),
        "hit_rate": fmean(recording.hits) if recording.hits else None,
        "share_ahead": fmean(one.hit is not None for one in outcomes),
    }


def _own_times(recording: Recording) -> dict[str, float]:
    """The engine's own time: all of a round in which the verifier waited for neither model."""
    own_s, speculators_s = [], []
    for round in recording.rounds:
        steps = [step for step in round.draft_steps if step.kind != "backup"]
        waited_s = sum(min(DRAFT_STEP(step.rows), max(0.0, step.end_s - round.asked_s)) for step in steps)
        own_s.append(round.end_s - round.start_s - VERIFY(round.rows) - waited_s)
        speculators_s.append(sum(step.seconds - DRAFT_STEP(step.rows) for step in steps))
    return {"own_ms": 1000 * fmean(own_s), "draft_steps_own_ms": 1000 * fmean(speculators_s)}
