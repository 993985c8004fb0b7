"""Builds the draft's side from plain data, in whichever process it is to run."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.drafters.blind import RandomDrafter, SilentDrafter
from saguaro.drafters.heads.assistant import AssistantDrafter
from saguaro.drafters.heads.block import BlockDrafter
from saguaro.drafters.heads.stepping import SteppingDrafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram.drafter import NgramDrafter
from saguaro.drafters.ngram.replies import MAX_TOKENS, Replies
from saguaro.drafters.ngram.speculator import NgramSpeculator
from saguaro.drafters.rollout.tree_builder import RolloutTreeBuilder, RollsOut
from saguaro.drafters.skimming import SkimmingDrafter, SkimmingTranslatingDrafter
from saguaro.drafters.translating import TranslatingDrafter
from saguaro.errors import OptionError
from saguaro.extend.adapter import PluginDrafter
from saguaro.extend.drafter import Drafter
from saguaro.grammars.compiler import DraftGrammars, Grammars
from saguaro.kv.pages import PAGE_SIZE
from saguaro.launch.capacity import DEFAULT_MAX_SEQUENCES, MAX_DRAFT_PASS_ROWS, Capacity
from saguaro.launch.models import Model, draft_model, load_translation, open_draft
from saguaro.machine.device import Cuda, device_of
from saguaro.machine.placement import Placement
from saguaro.ops.sparse_sampling import SparseSampling
from saguaro.options import names_class
from saguaro.policy.search import search_space_of, tree_config_of
from saguaro.runtime.heads import AssistantRunner, BlockRunner, SteppingRunner
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.config import MAX_BUDGET
from saguaro.speculation.drafter import PREFILL_CHUNK, NodeDrafter
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.planners.chain import Planner
from saguaro.speculation.planners.chain_adapter import ChainPlanner
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import NodePlanner
from saguaro.speculation.planners.probability import ProbabilityPlanner
from saguaro.speculation.planners.uniform import UniformPlanner
from saguaro.speculation.proposer import Proposer
from saguaro.speculation.tree_builder import TreeBuilder
from saguaro.speculation.trees import DraftTrees
from saguaro.text.tokenizer import tokenizer_json
from saguaro.text.vocabulary import Vocabulary

# A drafter ranks this many tokens after each node. Later ones are hardly ever the target's.
NUM_CANDIDATES = 16
# The draft's KV has slots for the branches of this many outcomes a sequence, unless the budget is given.
USUAL_BUDGET = 24

_CHAIN_PLANNERS: dict[str, type[Planner]] = {"geometric": GeometricPlanner, "uniform": UniformPlanner}
PLANNERS = ("probability", *_CHAIN_PLANNERS)
# Each is made from the settings and the size of the vocabulary.
_MODELLESS: dict[str, Callable[[Settings, int], NodeDrafter]] = {
    "ngram": lambda settings, vocab: NgramDrafter(_replies(settings)),
    "random": lambda settings, vocab: RandomDrafter(vocab),
    "none": lambda settings, vocab: SilentDrafter(),
}


class DraftSetup(msgspec.Struct, frozen=True):
    settings: Settings
    source: str  # a model's folder, mtp, ngram, or module:Class
    placement: Placement
    capacity: Capacity
    vocab: int  # the target's
    tokenizer: str | None = None  # a checkpoint to take it from, should a grammar need it
    foreign: Vocabulary | None = None  # the target's, where the draft has another
    copies: bool = False  # whether n-grams stand in for the drafter where they are sure
    skims: bool = False  # whether a model leaves out the middle of a long prompt


def branch_tokens(settings: Settings) -> int:
    """The KV slots that every sequence's branches need, beyond whatever the target holds."""
    tree_config = tree_config_of(settings)
    sequences = settings.max_num_seqs or DEFAULT_MAX_SEQUENCES
    width = tree_config.width if tree_config.fixed_depth else 1
    # A sequence on its own gets the largest budget, and no step has more rows than a pass.
    rows = min(Cuda.max_rows, max(MAX_BUDGET, sequences * (settings.cache_budget or USUAL_BUDGET) * width))
    return rows * (tree_config.depth + 1) + sequences * 2 * (tree_config.nodes + PAGE_SIZE)


def is_model(draft: str) -> bool:
    return draft != "ngram" and not names_class(draft)


def check_plugins(settings: Settings) -> None:
    """Fails before anything is loaded, and leaves the search path as a child process will need it."""
    for name in (settings.draft, settings.backup):
        if name and names_class(name):
            _load_plugin(name, Drafter, NodeDrafter)
    if names_class(settings.fan_out):
        _load_plugin(settings.fan_out, Planner)


def make_coupling(settings: Settings) -> Coupling:
    return Rejection(settings.saguaro_c) if settings.coupling == "rejection" else SharedNoise()


def make_planner(name: str, vocab: int) -> NodePlanner:
    if name == "probability":
        return ProbabilityPlanner()
    planner_class = _CHAIN_PLANNERS.get(name) or _load_plugin(name, Planner)
    return ChainPlanner(planner_class(), vocab)


def make_inline(
    setup: DraftSetup, model: Model | None, target: Runner | None = None
) -> InlineSpeculator | NgramSpeculator:
    settings = setup.settings
    if setup.source == "ngram":
        return NgramSpeculator(_replies(settings))
    drafter = _drafter(setup, model, target)
    copier = NgramDrafter(_replies(settings)) if setup.copies else None
    builder = _builder_for(drafter, plans=False)
    proposer = Proposer(
        drafter, num_candidates_of(settings), grammars=_grammars(setup), make_builder=builder, copier=copier
    )
    return InlineSpeculator(proposer, setup.capacity.max_rows)


def make_ahead(setup: DraftSetup, model: Model | None = None) -> AheadSpeculator:
    # The draft reads prompts in small chunks, as the verifier may have to wait for one. A GPU reads more in that time.
    prefill_tokens = device_of(setup.placement.device).max_rows // 8
    drafter = _drafter(setup, model)
    return ahead_of(
        drafter, setup.settings, setup.vocab, setup.capacity.max_rows, prefill_tokens, _grammars(setup), setup.copies
    )


def ahead_of(
    drafter: NodeDrafter,
    settings: Settings,
    vocab: int,
    max_rows: int,
    prefill_tokens: int = PREFILL_CHUNK,
    grammars: DraftGrammars | None = None,
    copies: bool = False,
) -> AheadSpeculator:
    planner = make_planner(settings.fan_out, vocab)
    fast_name = "ngram" if settings.backup == "auto" else settings.backup
    fast = None if fast_name == "draft" else _modelless(fast_name, settings, vocab)
    backups = [fast] if fast else []
    builder = _builder_for(drafter, plans=True)
    proposer = Proposer(
        drafter, num_candidates_of(settings), backups, grammars, planner.sees_trees, builder, fast if copies else None
    )
    search_space = search_space_of(settings, "ssd", trees=proposer.grows_trees, reads_states=bool(drafter.aux_layers))
    return AheadSpeculator(proposer, planner, fast, search_space, max_rows, prefill_tokens)


def num_candidates_of(settings: Settings) -> int:
    """A planner may spend its whole budget on one position."""
    return max(NUM_CANDIDATES, tree_config_of(settings).children, (settings.cache_budget or 0) + 1)


def _builder_for(drafter: NodeDrafter, plans: bool) -> Callable[[DraftTrees], TreeBuilder]:
    if isinstance(drafter, RollsOut):
        return partial(RolloutTreeBuilder, drafter=drafter, plans=plans)
    return TreeBuilder


def _drafter(setup: DraftSetup, model: Model | None, target: Runner | None = None) -> NodeDrafter:
    if not is_model(setup.source):
        return _modelless(setup.source, setup.settings, setup.vocab)
    settings, capacity = setup.settings, setup.capacity
    model = model or draft_model(settings, open_draft(settings, setup.source), setup.placement.device)
    runner = model.runner(setup.placement, model.pool(capacity, branch_tokens(settings)), target)
    coupling = make_coupling(settings)
    vocab = setup.vocab
    max_rows = min(capacity.max_rows, MAX_DRAFT_PASS_ROWS)
    if setup.foreign is None and runner.backend.kind.rolls_out and isinstance(coupling, SharedNoise):
        return gpu_drafter(runner, vocab, max_rows, num_candidates_of(settings))
    match runner:
        case SteppingRunner():
            return SteppingDrafter(runner, coupling, vocab, max_rows)
        case BlockRunner():
            return BlockDrafter(runner, coupling, vocab, max_rows)
        case AssistantRunner():
            return AssistantDrafter(runner, coupling)
    if setup.foreign is None:
        same_vocabulary = SkimmingDrafter if setup.skims else ModelDrafter
        return same_vocabulary(runner, coupling, vocab, max_rows)
    translating = SkimmingTranslatingDrafter if setup.skims else TranslatingDrafter
    return translating(runner, coupling, vocab, max_rows, load_translation(setup.foreign, model.checkpoint))


def gpu_drafter(runner: Runner, vocab: int, max_rows: int, num_candidates: int) -> NodeDrafter:
    """One that waits for the device once for a whole branch, and not at each step. It drafts under shared noise."""
    from saguaro.drafters.heads.rollouts import AssistantRollouts, SteppingRollouts
    from saguaro.drafters.rollout.drafter import RolloutDrafter

    match runner:
        case SteppingRunner():
            return SteppingRollouts(runner, vocab, max_rows, num_candidates)
        case BlockRunner():
            return BlockDrafter(runner, SharedNoise(), vocab, max_rows, SparseSampling())
        case AssistantRunner():
            return AssistantRollouts(runner, max_rows, num_candidates)
    return RolloutDrafter(runner, vocab, max_rows, num_candidates)


def _grammars(setup: DraftSetup) -> DraftGrammars | None:
    name = setup.tokenizer
    if not name:
        return None
    token = setup.settings.hf_token
    return DraftGrammars(Grammars(lambda: tokenizer_json(open_model(name, token=token).tokenizer_source)))


def _replies(settings: Settings) -> Replies:
    """Without a prefix cache, nothing of a request outlives it."""
    return Replies(MAX_TOKENS if settings.enable_prefix_caching else 0)


def _modelless(name: str, settings: Settings, vocab: int) -> NodeDrafter:
    if name in _MODELLESS:
        return _MODELLESS[name](settings, vocab)
    # The benchmarks name drafters of the engine's own kind, which need no adapter.
    plugin = _load_plugin(name, Drafter, NodeDrafter)()
    return plugin if isinstance(plugin, NodeDrafter) else PluginDrafter(plugin, vocab)


def _load_plugin(name: str, base: type, *others: type) -> type[Any]:
    """The class named as module:Class. It extends `base`, or one of the `others`, which users are not told of."""
    module, _, attribute = name.partition(":")
    if module == "__main__":
        raise OptionError(f"{name} cannot reach the speculator's process; move the class to a module of its own")
    if os.getcwd() not in sys.path:  # a command does not look there by itself
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        if isinstance(error, ModuleNotFoundError) and error.name == module and module.endswith(".py"):
            meant = f"{module.removesuffix('.py')}:{attribute}"
            raise OptionError(f"cannot load {name}: name the module and not its file, as in {meant}") from None
        raise OptionError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, (base, *others))):
        raise OptionError(f"{name} must be a subclass of saguaro.extend.{base.__name__}")
    return found
