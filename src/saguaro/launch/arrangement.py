"""Settles where each model runs and how much KV it holds, from what fits the memory and what the probe measures."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from saguaro.config import Settings
from saguaro.errors import CapacityError, OptionError
from saguaro.kv.pages import PagePool
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, Footprint, fit, free_bytes
from saguaro.launch.models import Model, Shelf, draft_model, open_draft, open_target, taps_of, target_model
from saguaro.machine import placement
from saguaro.machine.gpus import usable_devices
from saguaro.machine.placement import Devices, Layout, Place
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.heads.dflash import DFlash
from saguaro.models.taps import HALF_BYTES, NO_TAPS, Taps
from saguaro.runtime.runner import Runner
from saguaro.theory.forecast import USUAL_PICK_S, Costs
from saguaro.tuning import probe

logger = logging.getLogger(__name__)

# Makes a runner for the target, on one rank or on several.
StartTarget = Callable[[Model, Place, PagePool], Runner]


@dataclass
class Pair:
    """The target and its draft, before their devices are known."""

    settings: Settings
    local_ranks: int
    shelf: Shelf
    taps: Taps = NO_TAPS  # what the drafter needs of the target
    _drafts: dict[str, Model] = field(default_factory=dict)  # by device
    _has_warned_of_paging: bool = False

    def __post_init__(self) -> None:
        settings = self.settings
        self.checkpoints: list[Checkpoint] = [open_target(settings)]
        if settings.mode != "ar" and settings.draft and not settings.speculator and drafting.is_model(settings.draft):
            self.checkpoints.append(open_draft(settings, settings.draft))
            self.taps = taps_of(self.checkpoints[1])
        if self.taps.reads_cache:
            self._check_sharing_cache()

    @property
    def draft_source(self) -> str:
        """A name by which another process finds the draft, with no network."""
        if len(self.checkpoints) > 1 and self.settings.draft != "mtp":
            return str(self.checkpoints[1].location)
        return self.settings.draft or ""

    def target(self, device: str) -> Model:
        return replace(target_model(self.settings, self.checkpoints[0], device, self.shelf), taps=self.taps)

    def draft(self, device: str) -> Model | None:
        if device not in self._drafts and len(self.checkpoints) > 1:
            self._drafts[device] = draft_model(self.settings, self.checkpoints[1], device)
        return self._drafts.get(device)

    def unload_drafts(self, keep: str | None) -> None:
        """Lets go of those that only the probe needed."""
        self._drafts = {device: model for device, model in self._drafts.items() if device == keep}

    def capacity(self, on: Devices) -> Capacity:
        target = self.target(on[0])
        need = target.footprint(self.local_ranks)
        try:
            return self._capacity(on, need)
        except CapacityError:
            if not (share := target.pageable_share()):
                raise
        capacity = self._capacity(on, replace(need, weight_bytes=int(need.weight_bytes * (1 - share))))
        if not self._has_warned_of_paging:
            self._has_warned_of_paging = True
            logger.warning("%s does not fit the memory, so its experts are read from disk as needed.", need.name)
        return capacity

    def _check_sharing_cache(self) -> None:
        settings, reason = self.settings, f"{self.checkpoints[1].name} reads the target's cache"
        if settings.mode == "ssd":
            raise OptionError(f"{reason}, so it cannot draft ahead; use mode 'sd' or 'auto'")
        if settings.tensor_parallel_size > 1 or settings.draft_device not in (None, settings.device):
            raise OptionError(f"{reason}, so the two need one device; leave out draft_device and tensor_parallel_size")

    def _capacity(self, on: Devices, target: Footprint) -> Capacity:
        needs = [target]
        if self.taps:  # the tapped states lie in the host's memory, wherever the target runs
            row_bytes = self.taps.width(self.checkpoints[0].architecture.hidden) * HALF_BYTES
            needs.append(Footprint(target.name, "cpu", weight_bytes=0, kv_bytes_per_token=row_bytes))
        if draft := self.draft(on[1]):
            needs.append(draft.footprint(branch_tokens=drafting.branch_tokens(self.settings)))
        free = {need.device: free_bytes(need.device, self.settings) for need in needs}
        return fit(self.settings, self.checkpoints[0].architecture.max_positions, needs, free)

    def options(self) -> list[Devices]:
        """The placements that fit, all with the target on the first device that holds it."""
        allowed = usable_devices(self.settings, self.local_ranks)
        if self.taps.reads_cache:
            allowed = list(dict.fromkeys((device, device) for device, _ in allowed))
        fitting: list[Devices] = []
        errors = []
        for on in allowed:
            if not fitting or (on[0] == fitting[0][0] and len(self.checkpoints) > 1):
                try:
                    self.capacity(on)
                    fitting.append(on)
                except CapacityError as error:
                    errors.append(error)
        if not fitting:
            raise errors[0]
        if fitting[0][0] != allowed[0][0]:
            logger.warning("%s. It runs on the CPU instead.", errors[0])
        return fitting

    def costs(self, start_target: StartTarget, settle: Callable[[], object], layout: Layout) -> Costs:
        target, draft = self.target(layout.target.device), self.draft(layout.draft.device)

        def measure() -> probe.Timing:
            capacity = Capacity.for_one(probe.MOST_ROWS)
            big = start_target(target, layout.target, target.pool(capacity))
            small = draft.runner(layout.draft, draft.pool(capacity), big) if draft else None
            settle()  # nothing else may run beside the probe
            logger.info("Timing %s on %s, once for this machine.", layout.mode, layout)
            return probe.measure(big, small, together=layout.mode == "ssd")

        machine = [placement.device_name(place.device) for place in (layout.target, layout.draft)]
        costs = probe.remembered((machine, layout, target.workload, draft and draft.workload), measure).costs()
        return (
            replace(costs, pick_s=USUAL_PICK_S)
            if draft and isinstance(draft.checkpoint.architecture, DFlash)
            else costs
        )
