"""Runs the contestants in turn on each prompt, so that a drifting machine treats them alike."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import httpx

from saguaro.bench.contestants import Contestant, Local, Peer, Trial
from saguaro.bench.round_log import RoundLog, Source
from saguaro.config import Settings
from saguaro.engine.input_processor import Prompt
from saguaro.launch.assembly import assemble
from saguaro.launch.models import ModelCache
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import usable_devices
from saguaro.progress import progress
from saguaro.request import SamplingParams
from saguaro.tuning.choice import likeliest_for_ssd
from saguaro.writing import Journal

Timed = TypeVar("Timed")

EQUAL = "Equal hardware: every mode may use all the cores"
PAPER = "The paper's comparison: the target has the same cores in every mode, and ssd's draft gets more"


@dataclass(frozen=True)
class Lineup:
    tables: dict[str, list[Contestant]]  # by title; the first of each is its baseline
    first: Local  # the engine of the first mode, which also prepares the prompts

    @property
    def contestants(self) -> list[Contestant]:
        return list(dict.fromkeys(one for table in self.tables.values() for one in table))


def line_up(
    settings: Settings,
    modes: Sequence[str],
    variants: dict[str, dict[str, Any]],
    peers: dict[str, str],
    stack: ExitStack,
) -> Lineup:
    """Starts each distinct engine once. They share the target's weights."""
    client = stack.enter_context(httpx.Client(timeout=3600))
    servers: list[Contestant] = [Peer(name, url, client) for name, url in peers.items()]
    settings = replace(settings, enable_prefix_caching=False)
    devices = likeliest_for_ssd(usable_devices(settings))
    split = placement.side_by_side(settings, Hardware.detect(), devices)
    target = split.target
    draft = split.draft
    all_threads = target.threads + draft.threads if settings.threads else None
    model_cache: ModelCache = {}
    started: dict[Settings, Local] = {}

    def local(name: str, **changes: Any) -> Local:
        changed = replace(settings, **changes)
        if changed not in started:
            started[changed] = Local(name, stack.enter_context(assemble(changed, model_cache)))
        return started[changed]

    def on_all_cores(mode: str) -> Local:
        if mode == "ssd" and settings.speculator:
            return local(mode, mode=mode)
        if mode == "ssd":  # the split that the paper's comparison is built on
            return local(mode, mode=mode, threads=target.threads, draft_threads=draft.threads)
        return local(mode, mode=mode, threads=all_threads if "ssd" in modes else settings.threads)

    equal = [on_all_cores(mode) for mode in modes]
    tables = {EQUAL: [*equal, *(local(name, **changes) for name, changes in variants.items()), *servers]}
    if "ssd" in modes and len(modes) > 1 and not settings.speculator:
        target_cores = {"threads": target.threads} if devices.target == "cpu" else {}
        fixed = [mode for mode in modes if mode != "auto"]
        tables[PAPER] = [
            on_all_cores(mode) if mode == "ssd" else local(mode, mode=mode, **target_cores) for mode in fixed
        ]
    return Lineup(tables, equal[0])


def in_order(contestants: Sequence[Timed], turn: int) -> Sequence[Timed]:
    """Every other turn goes backwards, so that a machine that is slowing down or speeding up favours nobody."""
    return contestants[::-1] if turn % 2 else contestants


def race(
    contestants: Sequence[Contestant],
    groups: Sequence[Sequence[Prompt]],
    params: SamplingParams,
    round_log: Journal | None = None,
) -> dict[Contestant, list[Trial]]:
    runs: dict[Contestant, list[Trial]] = {contestant: [] for contestant in contestants}
    with progress("Timing", len(groups) * len(contestants)) as advance:
        for contestant in contestants:
            contestant.run(["Warm up."], replace(params, max_tokens=4, min_tokens=4))
            if round_log is not None and isinstance(contestant, Local):
                contestant.parts.engine.observers.append(RoundLog(round_log, _source_of(contestant)))
        for index, group in enumerate(groups):
            for contestant in in_order(contestants, index):
                runs[contestant].append(contestant.run(group, params))
                advance(1)
    return runs


def _source_of(contestant: Local) -> Source:
    parts = contestant.parts
    shape = parts.input_processor.tree_config
    return Source(
        name=contestant.name,
        mode=parts.layout.mode,
        target=str(parts.layout.target),
        lookahead=shape.depth,
        budget=parts.settings.cache_budget or 0,
        tree_nodes=0 if shape.is_chain else shape.nodes,
        interruptible=parts.settings.interrupt_drafting,
    )
