"""Builds the draft's side from plain data, in whichever process it is to run."""

from collections.abc import Callable

import msgspec

from saguaro.config import Settings
from saguaro.drafters.blind import RandomDrafter, SilentDrafter
from saguaro.drafters.drafter import Drafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram import NgramDrafter
from saguaro.drafters.shortcut import ShortcutDrafter
from saguaro.launch import plugins
from saguaro.launch.capacity import Capacity, make_pool
from saguaro.launch.models import Model
from saguaro.machine.placement import Place
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.loader import Precision
from saguaro.options import names_class
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.backup import Backup, FixedBackup, SwitchingBackup
from saguaro.speculation.budget import Budget
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import Planner
from saguaro.speculation.planners.probability import ProbabilityPlanner
from saguaro.speculation.planners.uniform import UniformPlanner

# Planners rank at least this many tokens at each position, whatever the budget.
MIN_CANDIDATES = 9
# The bounds of a lookahead and of a budget that are chosen at run time.
MOST_LOOKAHEAD, BUDGETS = 12, (2, 24)

PLANNERS: dict[str, type[Planner]] = {
    "probability": ProbabilityPlanner,
    "geometric": GeometricPlanner,
    "uniform": UniformPlanner,
}
# Each is made from the size of the vocabulary.
_MODELLESS: dict[str, Callable[[int], Drafter]] = {
    "ngram": lambda vocab: NgramDrafter(),
    "random": RandomDrafter,
    "none": lambda vocab: SilentDrafter(),
}


class DraftSetup(msgspec.Struct, frozen=True):
    settings: Settings
    source: str  # a model's folder, ngram, or module:Class
    place: Place
    capacity: Capacity
    vocab: int  # the target's

    @property
    def lookahead(self) -> int:
        """The most that is drafted in a round."""
        return self.settings.lookahead or MOST_LOOKAHEAD

    @property
    def budgets(self) -> tuple[int, int]:
        """The least and the most."""
        fixed = self.settings.cache_budget
        return (fixed, fixed) if fixed else BUDGETS


def is_model(draft: str) -> bool:
    return draft != "ngram" and not names_class(draft)


def check_plugins(settings: Settings) -> None:
    """Fails before anything is loaded, and leaves the search path as a child process will need it."""
    for name, base in ((settings.draft, Drafter), (settings.backup, Drafter), (settings.fan_out, Planner)):
        if name and names_class(name):
            plugins.load(name, base)


def make_coupling(settings: Settings) -> Coupling:
    return Rejection(settings.saguaro_c) if settings.coupling == "rejection" else SharedNoise()


def draft_model(settings: Settings, source: str, device: str) -> Model:
    precision = Precision(settings.dtype, settings.draft_quantization or "int8")
    return Model(Checkpoint(source), precision, device, settings.backend, {})


def _drafter(setup: DraftSetup, candidates: int, model: Model | None = None) -> Drafter:
    if not is_model(setup.source):
        return _modelless(setup.source, setup.vocab)
    model = model or draft_model(setup.settings, setup.source, setup.place.device)
    # Whatever the target holds, and every sequence's branches besides.
    branch_tokens = setup.capacity.max_sequences * (setup.budgets[1] + 4) * (setup.lookahead + 8)
    pool = make_pool(setup.capacity.kv_tokens + branch_tokens, setup.capacity.idle_tokens)
    return ModelDrafter(model.runner(setup.place, pool), make_coupling(setup.settings), setup.vocab, candidates)


def make_backup(name: str, primary: Drafter, vocab: int) -> Backup:
    if name == "auto":
        return SwitchingBackup(primary, NgramDrafter())
    return FixedBackup(primary if name == "draft" else _modelless(name, vocab))


def make_inline(setup: DraftSetup, model: Model | None, prefill_tokens: int) -> InlineSpeculator:
    drafter = _drafter(setup, MIN_CANDIDATES, model)
    # Whoever names the mode gets the draft that they named, and nothing else.
    if setup.settings.mode == "auto" and is_model(setup.source):
        drafter = ShortcutDrafter(drafter)
    return InlineSpeculator(drafter, setup.vocab, prefill_tokens)


def make_ahead(setup: DraftSetup) -> AheadSpeculator:
    settings, drafter = setup.settings, _drafter(setup, max(MIN_CANDIDATES, setup.budgets[1] + 1))
    planner = (PLANNERS.get(settings.fan_out) or plugins.load(settings.fan_out, Planner))()
    backup = make_backup(settings.backup, drafter, setup.vocab)
    return AheadSpeculator(drafter, setup.vocab, planner, backup, Budget(*setup.budgets), settings.interrupt_drafting)


def _modelless(name: str, vocab: int) -> Drafter:
    return _MODELLESS[name](vocab) if name in _MODELLESS else plugins.load(name, Drafter)()
