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
from saguaro.launch.capacity import CPU_ROWS, DEFAULT_MAX_SEQUENCES, GPU_ROWS, Capacity, make_pool
from saguaro.launch.models import Model, draft_model, open_draft
from saguaro.machine.placement import Place, is_gpu
from saguaro.options import names_class
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.grammar import Grammars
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
from saguaro.text.tokenizer import tokenizer_json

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
    tokenizer: str | None = None  # a checkpoint to take it from, should a grammar need it


def most_lookahead(settings: Settings) -> int:
    return settings.lookahead or MOST_LOOKAHEAD


def budgets(settings: Settings) -> tuple[int, int]:
    """The least and the most."""
    return (settings.cache_budget, settings.cache_budget) if settings.cache_budget else BUDGETS


def branch_tokens(settings: Settings) -> int:
    """The KV slots that every sequence's branches need, beyond whatever the target holds."""
    sequences = settings.max_num_seqs or DEFAULT_MAX_SEQUENCES
    return sequences * (budgets(settings)[1] + 4) * (most_lookahead(settings) + 8)


def is_model(draft: str) -> bool:
    return draft != "ngram" and not names_class(draft)


def check_plugins(settings: Settings) -> None:
    """Fails before anything is loaded, and leaves the search path as a child process will need it."""
    for name, base in ((settings.draft, Drafter), (settings.backup, Drafter), (settings.fan_out, Planner)):
        if name and names_class(name):
            plugins.load(name, base)


def make_coupling(settings: Settings) -> Coupling:
    return Rejection(settings.saguaro_c) if settings.coupling == "rejection" else SharedNoise()


def _drafter(setup: DraftSetup, candidates: int, model: Model | None) -> Drafter:
    if not is_model(setup.source):
        return _modelless(setup.source, setup.vocab)
    settings = setup.settings
    model = model or draft_model(settings, open_draft(settings, setup.source), setup.place.device)
    pool = make_pool(setup.capacity.kv_tokens + branch_tokens(settings), setup.capacity.idle_tokens)
    return ModelDrafter(model.runner(setup.place, pool), make_coupling(settings), setup.vocab, candidates)


def make_backup(name: str, primary: Drafter, vocab: int) -> Backup:
    if name == "auto":
        return SwitchingBackup(primary, NgramDrafter())
    return FixedBackup(primary if name == "draft" else _modelless(name, vocab))


def make_inline(setup: DraftSetup, model: Model | None) -> InlineSpeculator:
    drafter = _drafter(setup, MIN_CANDIDATES, model)
    # Whoever names the mode gets the draft that they named, and nothing else.
    if setup.settings.mode == "auto" and is_model(setup.source):
        drafter = ShortcutDrafter(drafter)
    return InlineSpeculator(drafter, setup.vocab, setup.capacity.max_rows, _grammars(setup))


def make_ahead(setup: DraftSetup, model: Model | None = None) -> AheadSpeculator:
    settings, sizes = setup.settings, budgets(setup.settings)
    drafter = _drafter(setup, max(MIN_CANDIDATES, sizes[1] + 1), model)
    planner = (PLANNERS.get(settings.fan_out) or plugins.load(settings.fan_out, Planner))()
    backup = make_backup(settings.backup, drafter, setup.vocab)
    # On a CPU a longer step would keep the verifier waiting. On a GPU it takes hardly longer.
    prefill_tokens = (GPU_ROWS if is_gpu(setup.place.device) else CPU_ROWS) // 8
    return AheadSpeculator(
        drafter,
        setup.vocab,
        planner,
        backup,
        Budget(*sizes),
        settings.interrupt_drafting,
        _grammars(setup),
        prefill_tokens,
    )


def _grammars(setup: DraftSetup) -> Grammars | None:
    name = setup.tokenizer
    return Grammars(lambda: tokenizer_json(open_draft(setup.settings, name).tokenizer_source)) if name else None


def _modelless(name: str, vocab: int) -> Drafter:
    return _MODELLESS[name](vocab) if name in _MODELLESS else plugins.load(name, Drafter)()
