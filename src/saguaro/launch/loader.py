"""Loads the two models, for the probe that times them and for the engine. What the probe loaded is used again."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from saguaro.kv.pages import PagePool
from saguaro.launch.capacity import Capacity
from saguaro.launch.models import Model
from saguaro.launch.neighbours import ALONE, Neighbours
from saguaro.launch.resolve import Resolved
from saguaro.machine.device import device_of
from saguaro.machine.placement import Layout, Placement
from saguaro.models.heads.dflash import DFlash
from saguaro.policy.forecast import USUAL_PICK_S, Costs
from saguaro.runtime.runner import Runner
from saguaro.tuning import probe, stored

logger = logging.getLogger(__name__)

# Makes a runner for the target, on one rank or on several.
StartTarget = Callable[[Model, Placement, PagePool], Runner]


class Loader:
    def __init__(self, resolved: Resolved, start_target: StartTarget, neighbours: Neighbours = ALONE) -> None:
        self._neighbours = neighbours
        self._resolved = resolved
        self.start_target = start_target
        self._probed_drafts: dict[str, Model | None] = {}  # by device
        self._timed: dict[Layout, tuple[object, Costs]] = {}  # with the key under which the timing is stored

    def measure(self, layout: Layout) -> Costs:
        """The times of the layout's passes. They are kept on disk, so only a first start loads models for this."""
        target = self._resolved.target_on(layout.target.device, layout.target.split)
        draft = self._probed_drafts.setdefault(layout.draft.device, self._resolved.draft_on(layout.draft.device))
        devices = [device_of(device).description() for device in layout.devices]
        key = (devices, layout, target.workload, draft and draft.workload)
        costs = stored.remembered(key, partial(self._time, layout, target, draft)).costs()
        self._timed[layout] = (key, costs)
        if draft and isinstance(draft.checkpoint.architecture, DFlash):
            return replace(costs, pick_s=USUAL_PICK_S)
        return costs

    def timing_checks(self, chosen: Layout) -> list[stored.TimingCheck]:
        """Observers for the engine. The layouts were timed together, so one that is contradicted discredits all."""
        keys = [key for key, _ in self._timed.values()]
        return [
            stored.TimingCheck(costs.verify_s, keys)
            for layout, (_, costs) in self._timed.items()
            if layout.target == chosen.target and layout.is_side_by_side == chosen.is_side_by_side
        ]

    def take_draft(self, device: str) -> Model | None:
        """The draft for that device, with its weights if the probe loaded them. Those on other devices are let go."""
        draft = self._probed_drafts.get(device) or self._resolved.draft_on(device)
        self._probed_drafts.clear()
        return draft

    def _time(self, layout: Layout, target: Model, draft: Model | None) -> probe.Timing:
        capacity = Capacity.for_one(probe.MAX_ROWS)
        target_runner = self.start_target(target, layout.target, target.pool(capacity))
        draft_runner = draft.runner(layout.draft, draft.pool(capacity), target_runner) if draft else None
        # The tokenizer's thread must be done, since nothing else may run beside the probe.
        self._resolved.tokenizer.result()
        logger.info("Timing %s on %s, once for this machine.", layout.mode, layout)
        with self._neighbours.turn():
            return probe.measure(target_runner, draft_runner, together=layout.is_side_by_side)
