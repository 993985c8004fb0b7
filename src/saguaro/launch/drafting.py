"""Builds the draft's side from plain data, in whichever process it is to run."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec

from saguaro.config import Settings
from saguaro.drafters.adapter import PluginDrafter
from saguaro.drafters.assistant import AssistantDrafter
from saguaro.drafters.blind import RandomDrafter, SilentDrafter
from saguaro.drafters.block import BlockDrafter
from saguaro.drafters.drafter import NodeDrafter
from saguaro.drafters.forest import Forest
from saguaro.drafters.head import HeadDrafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram import NgramDrafter
from saguaro.drafters.plugin import Drafter
from saguaro.drafters.shortcut import ShortcutDrafter, ShortcutTranslatingDrafter
from saguaro.drafters.translating import TranslatingDrafter
from saguaro.kv.pages import PAGE_SIZE
from saguaro.launch import plugins
from saguaro.launch.capacity import CPU_ROWS, DEFAULT_MAX_SEQUENCES, GPU_ROWS, MOST_DRAFT_PASS_ROWS, Capacity
from saguaro.launch.models import Model, draft_model, load_translation, open_draft
from saguaro.machine.placement import Place, is_gpu, uses_triton
from saguaro.models.sources import open_model
from saguaro.ops.backend import Backend
from saguaro.ops.cpu import CpuBackend
from saguaro.options import names_class
from saguaro.runtime.heads import AssistantRunner, BlockRunner, SteppingRunner
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.grammar import Grammars
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.growth import Grower
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.planners.adapter import ChainPlanner
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import NodePlanner
from saguaro.speculation.planners.plugin import Planner
from saguaro.speculation.planners.probability import ProbabilityPlanner
from saguaro.speculation.planners.uniform import UniformPlanner
from saguaro.speculation.proposer import CHUNK, Proposer
from saguaro.speculation.rolling import RollingGrower
from saguaro.text.tokenizer import tokenizer_json
from saguaro.text.vocabulary import Vocabulary
from saguaro.theory.search import MOST_BUDGET, freedom_of, proposal_shape

if TYPE_CHECKING:
    from saguaro.drafters.rollout import RolloutDrafter

# Each guess ranks this many tokens, for trees and planners to draw on. Later ones are hardly ever the target's.
CANDIDATES = 16
# The draft's KV has slots for the branches of this many outcomes a sequence, unless the budget is given.
USUAL_BUDGET = 24

_CHAIN_PLANNERS: dict[str, type[Planner]] = {"geometric": GeometricPlanner, "uniform": UniformPlanner}
PLANNERS = ("probability", *_CHAIN_PLANNERS)
# Each is made from the size of the vocabulary.
_MODELLESS: dict[str, Callable[[int], NodeDrafter]] = {
    "ngram": lambda vocab: NgramDrafter(),
    "random": RandomDrafter,
    "none": lambda vocab: SilentDrafter(),
}


class DraftSetup(msgspec.Struct, frozen=True):
    settings: Settings
    source: str  # a model's folder, mtp, ngram, or module:Class
    place: Place
    capacity: Capacity
    vocab: int  # the target's
    tokenizer: str | None = None  # a checkpoint to take it from, should a grammar need it
    foreign: Vocabulary | None = None  # the target's, where the draft has another
    takes_shortcuts: bool = False  # whether n-grams stand in for the model where they match well


def branch_tokens(settings: Settings) -> int:
    """The KV slots that every sequence's branches need, beyond whatever the target holds."""
    shape = proposal_shape(settings)
    sequences = settings.max_num_seqs or DEFAULT_MAX_SEQUENCES
    width = shape.width if shape.fixed_depth else 1
    # A sequence on its own gets the largest budget, and no step has more rows than a pass.
    rows = min(GPU_ROWS, max(MOST_BUDGET, sequences * (settings.cache_budget or USUAL_BUDGET) * width))
    return rows * (shape.depth + 1) + sequences * 2 * (shape.nodes + PAGE_SIZE)


def is_model(draft: str) -> bool:
    return draft != "ngram" and not names_class(draft)


def check_plugins(settings: Settings) -> None:
    """Fails before anything is loaded, and leaves the search path as a child process will need it."""
    for name in (settings.draft, settings.backup):
        if name and names_class(name):
            plugins.load(name, Drafter, NodeDrafter)
    if names_class(settings.fan_out):
        plugins.load(settings.fan_out, Planner)


def make_coupling(settings: Settings) -> Coupling:
    return Rejection(settings.saguaro_c) if settings.coupling == "rejection" else SharedNoise()


def make_planner(name: str, vocab: int) -> NodePlanner:
    if name == "probability":
        return ProbabilityPlanner(CpuBackend())
    planner_class = _CHAIN_PLANNERS.get(name) or plugins.load(name, Planner)
    return ChainPlanner(planner_class(), vocab)


def make_inline(setup: DraftSetup, model: Model | None, target: Runner | None = None) -> InlineSpeculator:
    drafter = _drafter(setup, model, target)
    grower = _grower_for(drafter, plans=False)
    proposer = Proposer(drafter, candidates_of(setup.settings), grammars=_grammars(setup), make_grower=grower)
    return InlineSpeculator(proposer, setup.capacity.max_rows)


def make_ahead(setup: DraftSetup, model: Model | None = None) -> AheadSpeculator:
    # The draft reads prompts in small chunks, as the verifier may have to wait for one. A GPU reads more in that time.
    prefill_tokens = (GPU_ROWS if is_gpu(setup.place.device) else CPU_ROWS) // 8
    drafter = _drafter(setup, model)
    return ahead_of(drafter, setup.settings, setup.vocab, setup.capacity.max_rows, prefill_tokens, _grammars(setup))


def ahead_of(
    drafter: NodeDrafter,
    settings: Settings,
    vocab: int,
    most_rows: int,
    prefill_tokens: int = CHUNK,
    grammars: Grammars | None = None,
) -> AheadSpeculator:
    planner = make_planner(settings.fan_out, vocab)
    fast_name = "ngram" if settings.backup == "auto" else settings.backup
    fast = None if fast_name == "draft" else _modelless(fast_name, vocab)
    others = [fast] if fast else []
    grower = _grower_for(drafter, plans=True)
    proposer = Proposer(drafter, candidates_of(settings), others, grammars, planner.sees_trees, grower)
    freedom = freedom_of(settings, "ssd", trees=proposer.grows_trees, reads_states=bool(drafter.taps))
    return AheadSpeculator(proposer, planner, fast, freedom, most_rows, prefill_tokens)


def candidates_of(settings: Settings) -> int:
    """A planner may spend its whole budget on one position."""
    return max(CANDIDATES, proposal_shape(settings).children, (settings.cache_budget or 0) + 1)


def _grower_for(drafter: NodeDrafter, plans: bool) -> Callable[[Forest, Backend], Grower]:
    if drafter.rolls_out:
        return partial(RollingGrower, drafter=cast("RolloutDrafter", drafter), plans=plans)
    return Grower


def _drafter(setup: DraftSetup, model: Model | None, target: Runner | None = None) -> NodeDrafter:
    if not is_model(setup.source):
        return _modelless(setup.source, setup.vocab)
    settings, capacity = setup.settings, setup.capacity
    model = model or draft_model(settings, open_draft(settings, setup.source), setup.place.device)
    runner = model.runner(setup.place, model.pool(capacity, branch_tokens(settings)), target)
    coupling = make_coupling(settings)
    vocab = setup.vocab
    most_rows = min(capacity.max_rows, MOST_DRAFT_PASS_ROWS)
    match runner:
        case SteppingRunner():
            return HeadDrafter(runner, coupling, vocab, most_rows)
        case BlockRunner():
            return BlockDrafter(runner, coupling, vocab, most_rows)
        case AssistantRunner():
            return AssistantDrafter(runner, coupling)
    if setup.foreign is None and uses_triton(setup.place, model.backend) and isinstance(coupling, SharedNoise):
        from saguaro.drafters.rollout import RolloutDrafter

        return RolloutDrafter(runner, vocab, most_rows, candidates_of(settings))
    if setup.foreign is None:
        same_vocabulary = ShortcutDrafter if setup.takes_shortcuts else ModelDrafter
        return same_vocabulary(runner, coupling, vocab, most_rows)
    translating = ShortcutTranslatingDrafter if setup.takes_shortcuts else TranslatingDrafter
    return translating(runner, coupling, vocab, most_rows, load_translation(setup.foreign, model.checkpoint))


def _grammars(setup: DraftSetup) -> Grammars | None:
    name = setup.tokenizer
    if not name:
        return None
    return Grammars(lambda: tokenizer_json(open_model(name, token=setup.settings.hf_token).tokenizer_source))


def _modelless(name: str, vocab: int) -> NodeDrafter:
    if name in _MODELLESS:
        return _MODELLESS[name](vocab)
    # The benchmarks name drafters of the engine's own kind, which need no adapter.
    plugin = plugins.load(name, Drafter, NodeDrafter)()
    return plugin if isinstance(plugin, NodeDrafter) else PluginDrafter(plugin, vocab)
