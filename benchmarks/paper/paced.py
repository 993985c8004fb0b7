"""The paper's regime, in simulated model time: the real engine, transport and child process over stand-in models."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import msgspec

from benchmarks.paper import stand_in_heads as heads
from benchmarks.paper.recording import read_scored
from benchmarks.paper.stand_in import DRAFT_STEP, POOL_TOKENS, VERIFY, Pace, PacedRunner, Replay
from benchmarks.paper.stand_in_gpu import PacedRollouts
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
from saguaro.launch.drafting import DraftSetup, num_candidates_of
from saguaro.launch.speculators import SpeculatorKind, local_speculator
from saguaro.machine import placement
from saguaro.machine.device import Cuda
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import ON_CPU, Placement
from saguaro.policy.forecast import USUAL_LATE_SHARE, USUAL_PICK_S, Costs
from saguaro.policy.policy import Policy
from saguaro.policy.search import tree_config_of
from saguaro.request import SamplingParams
from saguaro.runtime.heads import BlockRunner, SteppingRunner
from saguaro.runtime.runner import Runner
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.config import TreeConfig
from saguaro.text.tokenizer import Tokenizer
from saguaro.theory.curves import Curve
from saguaro.transport.remote import RemoteSpeculator
from saguaro.tuning import probe

# The drafters are made as plug-ins, perhaps in a child process, so these tell them what to replay and to rank.
_PATH_VARIABLE = "PACED_RECORDING"
_CANDIDATES_VARIABLE = "PACED_CANDIDATES"
_DRAFT_STEP_VARIABLE = "PACED_DRAFT_STEP"


def _draft_step() -> Pace:
    """The paper's, unless `measure` was given other costs."""
    given = os.environ[_DRAFT_STEP_VARIABLE]
    return _pace(Curve(msgspec.json.decode(given, type=dict[int, float]))) if given else DRAFT_STEP


def _pace(seconds: Curve) -> Pace:
    return lambda rows: float(seconds(rows))


class PacedRolloutDrafter(PacedRollouts):
    """How a small model drafts on a GPU."""

    def __init__(self) -> None:
        super().__init__(_replay(), _draft_step(), int(os.environ[_CANDIDATES_VARIABLE]))


class PacedStepDrafter(ModelDrafter[Runner]):
    """How it drafts on a CPU: the host reads each step, and may stop after any."""

    def __init__(self) -> None:
        replay = _replay()
        super().__init__(PacedRunner(replay, replay.draft, _draft_step()), SharedNoise(), replay.vocab, Cuda.max_rows)


class PacedHeadDrafter(heads.LosesWhenLate, SteppingDrafter):
    def __init__(self) -> None:
        runner = cast(SteppingRunner, heads.PacedHead(_replay()))
        super().__init__(runner, SharedNoise(), runner.vocab, Cuda.max_rows)


class PacedBlockDrafter(heads.LosesWhenLate, BlockDrafter):
    def __init__(self) -> None:
        runner = cast(BlockRunner, heads.PacedBlocks(_replay()))
        super().__init__(runner, SharedNoise(), runner.vocab, Cuda.max_rows)


_SPECULATORS = {"ar": SpeculatorKind.NONE, "sd": SpeculatorKind.INLINE, "ssd": SpeculatorKind.PROCESS}
_DRAFTERS = {
    "rollouts": PacedRolloutDrafter,
    "steps": PacedStepDrafter,
    "head": PacedHeadDrafter,
    "block": PacedBlockDrafter,
}


def _replay() -> Replay:
    return Replay(read_scored(Path(os.environ[_PATH_VARIABLE])))


@cache
def _probed_costs(path: Path) -> Costs:
    """What the probe tells the policy of the target and a small model."""
    replay = Replay(read_scored(path))
    target = PacedRunner(replay, replay.target, VERIFY)
    return probe.measure(target, PacedRunner(replay, replay.draft, DRAFT_STEP), False).costs()


def _target_and_costs(replay: Replay, costs: Costs, drafter: str) -> tuple[PacedRunner, Costs]:
    if drafter == "head":
        draft_s = Curve({rows: heads.HEAD_STEP(rows) for rows in probe.DRAFT_ROWS})
        return heads.TargetWithStates(replay, VERIFY, heads.HEAD_AUX_LAYERS), replace(costs, draft_s=draft_s)
    if drafter == "block":
        draft_s = Curve({blocks: heads.BLOCK_PASS(blocks * heads.BLOCK_SIZE) for blocks in probe.DRAFT_ROWS})
        costs = replace(costs, draft_s=draft_s, pick_s=USUAL_PICK_S)
        return heads.TargetWithStates(replay, VERIFY, heads.BLOCK_AUX_LAYERS), costs
    return PacedRunner(replay, replay.target, VERIFY), costs


def measure(
    path: Path,
    tokenizer: Tokenizer,
    batches: Sequence[int],
    drafter: str = "rollouts",
    late_share: float = USUAL_LATE_SHARE,
    given_costs: Costs | None = None,
    copies: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """`options` are settings of the engine. Each figure is over the rounds in which the batch was full.

    With `given_costs`, the target and a small model take those times instead of the paper's. With `copies`, n-grams
    stand in for the drafter where they are sure.
    """
    recorded = read_scored(path)
    replay, source = Replay(recorded), f"benchmarks.paper.paced:{_DRAFTERS[drafter].__name__}"
    settings = Settings("paced", source, threads=1, draft_threads=1, enable_prefix_caching=False, **options)
    os.environ[_PATH_VARIABLE] = str(path)
    os.environ[_CANDIDATES_VARIABLE] = str(num_candidates_of(settings))
    os.environ[heads.LATE_SHARE_VARIABLE] = str(late_share)
    os.environ[_DRAFT_STEP_VARIABLE] = msgspec.json.encode(given_costs.draft_s.points).decode() if given_costs else ""
    layout = placement.side_by_side(settings, Hardware.detect(), ON_CPU)
    # The stand-in uses no device. Naming one gives the speculator the chunks in which a GPU reads a prompt.
    place, capacity = (
        Placement("cuda:0", 1, layout.draft.cpus),
        Capacity(4096, max(batches), POOL_TOKENS, None, Cuda.max_rows),
    )
    verify = _pace(given_costs.verify_s) if given_costs else VERIFY
    if given_costs:
        target, costs = PacedRunner(replay, replay.target, verify), given_costs
    else:
        target, costs = _target_and_costs(replay, _probed_costs(path), drafter)
    tree_config = TreeConfig() if settings.mode == "ar" else tree_config_of(settings)
    input_processor = InputProcessor(tokenizer, target.pool, replay.vocab, frozenset(), 4096, tree_config)
    temperature = recorded[0].text.sampling_params.temperature
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=replay.length)
    points = []
    setup = DraftSetup(settings, source, place, capacity, replay.vocab, copies=copies)
    with local_speculator(_SPECULATORS[settings.mode], setup) as speculator:
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        for batch in batches:
            scheduler = Scheduler(target.pool, batch, Cuda.max_rows)
            engine = Engine(scheduler, Verifier(target, SharedNoise()), speculator, Policy(costs))
            engine.observers.append(recording := Recording())
            texts = _texts_for(batch, len(recorded), settings.mode)
            requests = input_processor.requests([replay.prompts[text] for text in texts], [params] * len(texts))
            list(Driver(engine).finished(requests))
            if [request.sequences[0].output for request in requests] != [replay.outputs[text] for text in texts]:
                raise SystemExit("the engine did not give the recorded text")
            where = {**options, "temperature": temperature, "batch": batch}
            points.append(where | _figures(recording.at_batch(batch), verify))
    return points


def _texts_for(batch: int, recorded: int, mode: str) -> list[int]:
    """Plain decoding takes the same time on any text. The other modes get them all, and enough to keep a batch full."""
    count = batch if mode == "ar" else max(recorded * (1 + batch // 4), 2 * batch)
    return [index % recorded for index in range(count)]


def _figures(recording: Recording, verify: Pace) -> dict[str, float | None]:
    rounds = recording.rounds
    outcomes = [one for round in rounds for one in round.sequences]
    return {
        "tokens_per_second": recording.tokens_per_second,
        "tokens_per_round": fmean(one.accepted + 1 for one in outcomes),
        "nodes": fmean(one.drafted for one in outcomes),
        "budget": fmean(round.budget for round in rounds),
        "hit_rate": fmean(recording.hits) if recording.hits else None,
        "share_ahead": fmean(one.hit is not None for one in outcomes),
        # All of a round but the target's pass: the wait for the draft, and the engine's own work.
        "idle_ms": 1000 * fmean(round.end_s - round.start_s - verify(round.rows) for round in rounds),
    }
