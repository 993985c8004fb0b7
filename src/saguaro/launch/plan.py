"""The second step of a start: every decision, as plain data, so that building need not test the mode.

Nothing here loads a model, but the `measure` that it is given may (loader.py).
"""

from collections.abc import Callable
from dataclasses import dataclass

from saguaro.engine.pass_size import min_efficient_rows
from saguaro.launch.capacity import Capacity
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.fitting import Machine
from saguaro.launch.resolve import Resolved
from saguaro.launch.speculators import SpeculatorKind
from saguaro.launch.splitting import placed
from saguaro.machine.device import device_of
from saguaro.machine.placement import Layout
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.policy.forecast import Costs
from saguaro.policy.search import tree_config_of
from saguaro.speculation.config import TreeConfig
from saguaro.tuning.choice import choose


@dataclass(frozen=True)
class Plan:
    layout: Layout  # the mode, and each model's device and cores
    reason: str  # why that layout was chosen
    costs: Costs | None  # the times of a pass, where the choice needed them
    capacity: Capacity
    speculator: SpeculatorKind
    draft: DraftSetup  # all that the speculator is built from
    tree_config: TreeConfig  # the limits of a proposal
    aux_layers: AuxLayers  # the hidden states that the target emits
    may_pause: bool  # whether the engine stops drafting while that does not pay
    min_pass_rows: int | None  # A slow pass over prompts is cut down to this. None keeps passes at their full size.
    warnings: tuple[str, ...]

    @property
    def summary(self) -> str:
        return f"Mode {self.layout.mode} on {self.layout}: {self.reason}."

    def __str__(self) -> str:
        capacity, tree_config = self.capacity, self.tree_config
        lines = (
            self.summary,
            f"Speculator: {self.speculator}, with proposals of up to {tree_config.nodes} tokens, "
            f"{tree_config.depth} deep.",
            f"KV cache: {capacity.kv_tokens} tokens, for {capacity.max_sequences} sequences "
            f"of up to {capacity.max_length}.",
            *self.warnings,
        )
        return "\n".join(lines)


def make_plan(resolved: Resolved, machine: Machine, measure: Callable[[Layout], Costs]) -> Plan:
    """`measure` gives the times of a layout's passes. It is asked only where the settings leave a choice."""
    fits = placed(resolved, machine)
    split = next(iter(fits.values())).split
    settings = resolved.for_split(split).settings
    choice = choose(settings, machine.hardware, list(fits), measure, resolved.aux_layers, split)
    layout = choice.layout
    # A draft on another host takes no memory here, so the target's first placement stands.
    fit = next(iter(fits.values())) if resolved.remote else fits[layout.devices]
    speculator = _speculator_kind(layout, is_remote=resolved.remote is not None)
    drafts = speculator is not SpeculatorKind.NONE
    # Whoever names a mode gets drafts in every round.
    is_automatic = settings.mode == "auto"
    draft = DraftSetup(
        settings=settings,
        source=resolved.draft_source,
        placement=layout.draft,
        capacity=fit.capacity,
        vocab=resolved.target.architecture.vocab,
        tokenizer=str(resolved.target.location),
        foreign=resolved.foreign,
        copies=resolved.draft is not None,
        skims=is_automatic and speculator is SpeculatorKind.INLINE,
    )
    on_accelerator = device_of(layout.target.device).is_accelerator and not split
    return Plan(
        layout=layout,
        reason=choice.reason,
        costs=choice.costs,
        capacity=fit.capacity,
        speculator=speculator,
        draft=draft,
        tree_config=tree_config_of(settings) if drafts else TreeConfig(),
        aux_layers=resolved.aux_layers if drafts else NO_AUX_LAYERS,
        # N-grams alone take no time, and weigh each proposal themselves.
        may_pause=is_automatic and settings.draft != "ngram",
        min_pass_rows=None if on_accelerator else min_efficient_rows(resolved.target.architecture),
        warnings=fit.warnings,
    )


def _speculator_kind(layout: Layout, is_remote: bool) -> SpeculatorKind:
    if layout.mode == "ar":
        return SpeculatorKind.NONE
    if layout.mode == "sd":
        return SpeculatorKind.INLINE
    if is_remote:
        return SpeculatorKind.REMOTE
    # Two processes on one GPU would only take turns.
    return SpeculatorKind.THREAD if layout.shares_streams else SpeculatorKind.PROCESS
