"""Builds the draft's side from plain data, in whichever process it is to run."""

import msgspec

from saguaro.config import Settings
from saguaro.drafters.drafter import Drafter
from saguaro.drafters.model import ModelDrafter
from saguaro.launch.capacity import Capacity, make_pool
from saguaro.launch.placement import Place, make_backend
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.loader import Precision, load_decoder
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.planners.geometric import GeometricPlanner

# Planners rank at least this many tokens at each position, whatever the budget.
MIN_CANDIDATES = 9


class DraftSetup(msgspec.Struct, frozen=True):
    settings: Settings
    source: str  # the draft's folder
    precision: Precision
    place: Place
    capacity: Capacity
    vocab: int  # the target's
    lookahead: int
    budget: int


def make_coupling(settings: Settings) -> Coupling:
    return SharedNoise()


def make_drafter(setup: DraftSetup) -> Drafter:
    backend = make_backend(setup.place, setup.settings.backend)
    decoder = load_decoder(Checkpoint(setup.source), backend, setup.precision)
    # Whatever the target holds, and every sequence's branches besides.
    branch_tokens = setup.capacity.max_sequences * (setup.budget + 4) * (setup.lookahead + 8)
    pool = make_pool(setup.capacity.kv_tokens + branch_tokens, setup.capacity.idle_tokens)
    candidates = max(MIN_CANDIDATES, setup.budget + 1)
    return ModelDrafter(Runner(decoder, backend, pool), make_coupling(setup.settings), setup.vocab, candidates)


def make_ahead(setup: DraftSetup) -> AheadSpeculator:
    drafter = make_drafter(setup)
    return AheadSpeculator(drafter, GeometricPlanner(), drafter, setup.budget)
