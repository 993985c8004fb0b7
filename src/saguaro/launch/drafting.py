"""Builds the draft's side from plain data, in whichever process it is to run."""

from collections.abc import Callable

import msgspec

from saguaro.config import Settings
from saguaro.drafters.blind import RandomDrafter, SilentDrafter
from saguaro.drafters.drafter import Drafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram import NgramDrafter
from saguaro.launch import plugins
from saguaro.launch.capacity import Capacity, make_pool
from saguaro.launch.placement import Place, make_backend
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.loader import Precision, load_decoder
from saguaro.options import names_class
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.backup import Backup, FixedBackup, SwitchingBackup
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import Planner
from saguaro.speculation.planners.probability import ProbabilityPlanner
from saguaro.speculation.planners.uniform import UniformPlanner

# Planners rank at least this many tokens at each position, whatever the budget.
MIN_CANDIDATES = 9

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
    precision: Precision
    place: Place
    capacity: Capacity
    vocab: int  # the target's
    lookahead: int
    budget: int


def is_model(draft: str) -> bool:
    return draft != "ngram" and not names_class(draft)


def check_plugins(settings: Settings) -> None:
    """Fails before anything is loaded, and leaves the search path as a child process will need it."""
    for name, base in ((settings.draft, Drafter), (settings.backup, Drafter), (settings.fan_out, Planner)):
        if name and names_class(name):
            plugins.load(name, base)


def make_coupling(settings: Settings) -> Coupling:
    return Rejection(settings.saguaro_c) if settings.coupling == "rejection" else SharedNoise()


def make_drafter(setup: DraftSetup) -> Drafter:
    if not is_model(setup.source):
        return _modelless(setup.source, setup.vocab)
    backend = make_backend(setup.place, setup.settings.backend)
    decoder = load_decoder(Checkpoint(setup.source), backend, setup.precision)
    # Whatever the target holds, and every sequence's branches besides.
    branch_tokens = setup.capacity.max_sequences * (setup.budget + 4) * (setup.lookahead + 8)
    pool = make_pool(setup.capacity.kv_tokens + branch_tokens, setup.capacity.idle_tokens)
    candidates = max(MIN_CANDIDATES, setup.budget + 1)
    return ModelDrafter(Runner(decoder, backend, pool), make_coupling(setup.settings), setup.vocab, candidates)


def make_backup(name: str, primary: Drafter, vocab: int) -> Backup:
    if name == "auto":
        return SwitchingBackup(primary, NgramDrafter())
    return FixedBackup(primary if name == "draft" else _modelless(name, vocab))


def make_ahead(setup: DraftSetup) -> AheadSpeculator:
    settings, drafter = setup.settings, make_drafter(setup)
    planner = (PLANNERS.get(settings.fan_out) or plugins.load(settings.fan_out, Planner))()
    backup = make_backup(settings.backup, drafter, setup.vocab)
    return AheadSpeculator(drafter, setup.vocab, planner, backup, setup.budget, settings.interrupt_drafting)


def _modelless(name: str, vocab: int) -> Drafter:
    return _MODELLESS[name](vocab) if name in _MODELLESS else plugins.load(name, Drafter)()
