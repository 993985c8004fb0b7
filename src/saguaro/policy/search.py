"""The configuration that the forecast finds fastest, among those that the settings leave open."""

from typing import Any

import numpy as np

from saguaro.config import Settings
from saguaro.policy.forecast import Costs, Rates, SpeculationConfig, tokens_per_second
from saguaro.request import MAX_LOOKAHEAD
from saguaro.speculation.config import MAX_BUDGET, SearchSpace, TreeConfig
from saguaro.theory.trees import tree_width

# The limits of what is chosen at run time.
MAX_DEPTH, MAX_NODES = 12, 127
AUTOMATIC = TreeConfig.tree(MAX_NODES, MAX_DEPTH, fixed_depth=False, fixed_size=False)
# Copying takes no step for each token, so it may go as deep as any proposal.
_COPYING = TreeConfig.tree(MAX_LOOKAHEAD, MAX_LOOKAHEAD, fixed_depth=False, fixed_size=False)

_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 12)
_NODES_PER_DEPTH = (1, 1.4, 2, 3, 5, 9, 16)
_BACKUP_STEPS = (1, 3, MAX_DEPTH)
_BUDGETS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 90, 128, 180, 256)

# The forecast for a head that drafts ahead is about this much too hopeful: its branches seldom grow to their full size.
_WAITING_PREMIUM = 1.1


def tree_config_of(settings: Settings) -> TreeConfig:
    if settings.tree_nodes:
        depth = settings.lookahead or MAX_DEPTH
        return TreeConfig.tree(settings.tree_nodes, depth, fixed_depth=settings.lookahead is not None)
    if settings.lookahead:
        return TreeConfig.chain(settings.lookahead)
    if settings.coupling == "rejection":
        return TreeConfig.chain(MAX_DEPTH, fixed=False)
    return _COPYING if settings.draft == "ngram" and settings.mode != "ssd" else AUTOMATIC


def search_space_of(settings: Settings, mode: str, trees: bool = True, reads_states: bool = False) -> SearchSpace:
    """Any backup that takes no time but proposes something is forecast as the n-gram drafter."""
    named = {"auto": ("draft", "ngram"), "draft": ("draft",), "none": ("none",)}
    backups = named.get(settings.backup, ("ngram",))
    budget = settings.cache_budget or 0
    may_wait = reads_states and not budget and "draft" in backups
    return SearchSpace(mode, trees, budget, backups, settings.interrupt_drafting, reads_states, may_wait)


def best_config(
    search_space: SearchSpace,
    tree_config: TreeConfig,
    batch: int,
    costs: Costs,
    rates: Rates,
    max_budget: int = MAX_BUDGET,
) -> SpeculationConfig:
    """The fastest configuration. Among equally fast ones it is the smallest."""
    if search_space.mode == "ar":
        return SpeculationConfig("ar", batch)
    found = []
    for configs in _configs(search_space, tree_config, batch, max_budget):
        speeds = tokens_per_second(configs, costs, rates)
        best = np.unravel_index(speeds.argmax(), speeds.shape)
        premium = _WAITING_PREMIUM if search_space.may_wait and configs.mode == "sd" else 1
        config = SpeculationConfig(*(_at(field, speeds.shape, best) for field in configs))
        found.append((premium * speeds[best], config))
    return max(found, key=lambda pair: pair[0])[1]


def _configs(
    search_space: SearchSpace, tree_config: TreeConfig, batch: int, max_budget: int
) -> list[SpeculationConfig]:
    """All the candidates. A configuration's arrays have an axis each for the backup's steps, depth, size and budget."""
    is_chain = tree_config.is_chain or not (search_space.trees or tree_config.fixed_size)
    free_depths = [depth for depth in _DEPTHS if depth <= tree_config.depth]
    depth = np.array([tree_config.depth] if tree_config.fixed_depth else free_depths)[:, None, None]
    if is_chain:
        nodes = depth
    elif tree_config.fixed_size:
        nodes = np.full_like(depth, tree_config.nodes)
    else:
        nodes = np.minimum(tree_config.nodes, np.round(depth * np.array(_NODES_PER_DEPTH)[:, None]))
    width = np.ones_like(nodes) if is_chain else tree_width(nodes)
    if not tree_config.fixed_depth:
        # It expands only the nodes that are likely to be sent.
        width = np.minimum(width, np.ceil(nodes / depth))
    in_turns = SpeculationConfig(search_space.mode, batch, depth, nodes, width)
    if search_space.mode == "sd":
        return [in_turns]
    budgets = [search_space.budget] if search_space.budget else [size for size in _BUDGETS if size <= max_budget]
    ahead = in_turns._replace(
        budget=np.array(budgets),
        # Where the depth is free, a step has as many rows as there are outcomes, and the likeliest nodes get them.
        ahead_width=width if tree_config.fixed_depth else 1,
        interruptible=search_space.interruptible,
        reads_states=search_space.reads_states,
    )
    steps = depth if tree_config.fixed_depth else np.minimum(depth, np.array(_BACKUP_STEPS)[:, None, None, None])
    configs = [
        ahead._replace(backup=name, backup_steps=steps if name == "draft" else 0) for name in search_space.backups
    ]
    # A head drafts better if it waits for the target's states, which may be worth more than the time saved.
    return [in_turns._replace(mode="sd"), *configs] if search_space.may_wait else configs


def _at(field: Any, tree_config: tuple[int, ...], index: tuple[np.intp, ...]) -> Any:
    return int(np.broadcast_to(field, tree_config)[index]) if isinstance(field, np.ndarray) else field
