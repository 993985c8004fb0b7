"""The recipe that the forecast finds fastest, among those that the settings leave open."""

from typing import Any

import msgspec
import numpy as np

from saguaro.config import Settings
from saguaro.theory.forecast import Costs, Rates, Recipe, tokens_per_second
from saguaro.theory.trees import Shape, tree_width

# The limits of what is chosen at run time.
MOST_DEPTH, MOST_NODES, MOST_BUDGET = 12, 127, 256
AUTOMATIC = Shape.tree(MOST_NODES, MOST_DEPTH, fixed_depth=False, fixed_size=False)

_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 12)
_NODES_PER_DEPTH = (1, 1.4, 2, 3, 5, 9, 16)
_BACKUP_STEPS = (1, 3, MOST_DEPTH)
_BUDGETS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 90, 128, 180, 256)

# The forecast for a head that drafts ahead is about this much too hopeful: its branches seldom grow to their full size.
_WAITING_PREMIUM = 1.1


class Freedom(msgspec.Struct, frozen=True):
    """Which recipes a speculator can follow, given the user's settings and its drafter. The policy picks among them."""

    mode: str = "ar"
    trees: bool = True  # its drafter and its planner are of use for trees
    budget: int = 0  # the size of its cache if that is fixed, or else 0
    backups: tuple[str, ...] = ("draft", "ngram")  # "draft" is the slow backup, and "ngram" stands for any fast one
    interruptible: bool = True  # an outcome stops the drafting ahead
    reads_states: bool = False  # its drafter is a head
    may_wait: bool = False  # it may stop drafting ahead, and wait for the target's states instead


def proposal_shape(settings: Settings) -> Shape:
    if settings.tree_nodes:
        depth = settings.lookahead or MOST_DEPTH
        return Shape.tree(settings.tree_nodes, depth, fixed_depth=settings.lookahead is not None)
    if settings.lookahead:
        return Shape.chain(settings.lookahead)
    return Shape.chain(MOST_DEPTH, fixed=False) if settings.coupling == "rejection" else AUTOMATIC


def freedom_of(settings: Settings, mode: str, trees: bool = True, reads_states: bool = False) -> Freedom:
    """Any backup that takes no time but proposes something is forecast as the n-gram drafter."""
    named = {"auto": ("draft", "ngram"), "draft": ("draft",), "none": ("none",)}
    backups = named.get(settings.backup, ("ngram",))
    may_wait = reads_states and not settings.cache_budget and "draft" in backups
    return Freedom(
        mode, trees, settings.cache_budget or 0, backups, settings.interrupt_drafting, reads_states, may_wait
    )


def best_recipe(
    freedom: Freedom, shape: Shape, batch: int, costs: Costs, rates: Rates, most_budget: int = MOST_BUDGET
) -> Recipe:
    """The fastest recipe. Among equally fast ones it is the smallest."""
    if freedom.mode == "ar":
        return Recipe("ar", batch)
    found = []
    for recipes in _recipes(freedom, shape, batch, most_budget):
        speeds = tokens_per_second(recipes, costs, rates)
        best = np.unravel_index(speeds.argmax(), speeds.shape)
        premium = _WAITING_PREMIUM if freedom.may_wait and recipes.mode == "sd" else 1
        recipe = Recipe(*(_at(field, speeds.shape, best) for field in recipes))
        found.append((premium * speeds[best], recipe))
    return max(found, key=lambda pair: pair[0])[1]


def _recipes(freedom: Freedom, shape: Shape, batch: int, most_budget: int) -> list[Recipe]:
    """All the candidates. A recipe's arrays have an axis each for the backup's steps, depth, size and budget."""
    is_chain = shape.is_chain or not (freedom.trees or shape.fixed_size)
    depths = [shape.depth] if shape.fixed_depth else [depth for depth in _DEPTHS if depth <= shape.depth]
    depth = np.array(depths)[:, None, None]
    if is_chain:
        nodes = depth
    elif shape.fixed_size:
        nodes = np.full_like(depth, shape.nodes)
    else:
        nodes = np.minimum(shape.nodes, np.round(depth * np.array(_NODES_PER_DEPTH)[:, None]))
    width = np.ones_like(nodes) if is_chain else tree_width(nodes)
    if not shape.fixed_depth:
        # It expands only the nodes that are likely to be sent.
        width = np.minimum(width, np.ceil(nodes / depth))
    in_turns = Recipe(freedom.mode, batch, depth, nodes, width)
    if freedom.mode == "sd":
        return [in_turns]
    budgets = [freedom.budget] if freedom.budget else [size for size in _BUDGETS if size <= most_budget]
    ahead = in_turns._replace(
        budget=np.array(budgets),
        # Where the depth is free, a step has as many rows as there are outcomes, and the likeliest nodes get them.
        ahead_width=width if shape.fixed_depth else 1,
        interruptible=freedom.interruptible,
        reads_states=freedom.reads_states,
    )
    steps = depth if shape.fixed_depth else np.minimum(depth, np.array(_BACKUP_STEPS)[:, None, None, None])
    recipes = [ahead._replace(backup=name, backup_steps=steps if name == "draft" else 0) for name in freedom.backups]
    # A head drafts better if it waits for the target's states, which may be worth more than the time saved.
    return [in_turns._replace(mode="sd"), *recipes] if freedom.may_wait else recipes


def _at(field: Any, shape: tuple[int, ...], index: tuple[np.intp, ...]) -> Any:
    return int(np.broadcast_to(field, shape)[index]) if isinstance(field, np.ndarray) else field
