"""Grows branches best first, and picks the nodes that are worth sending.

A node's chance is that of its whole path being accepted, so it is also the tokens that the node is
expected to yield. A step expands the likeliest nodes of each branch, all in one batch.

Every decision about a position is taken before its token is drawn, unless the token carries no q.
Dropping a token that was drawn from a q would bias the output.
"""

import functools
import time
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.drafters.drafter import NodeDrafter
from saguaro.drafters.forest import Forest
from saguaro.ops.backend import Backend
from saguaro.sampling.coupling import Guesses
from saguaro.speculation.calibration import Calibration
from saguaro.speculation.messages import DraftParams, DraftStep
from saguaro.speculation.prices import Prices
from saguaro.theory.trees import Shape, expansion_gain

# Where the size is free, a rival that is less likely than this does not become a node.
LEAST_CHANCE = 0.004
# A score of 0 is never chosen, so no chance falls to it.
_TINY = 1e-300


class Limits(NamedTuple):
    """By sequence: its shape, and then what this round allows."""

    width: Ints
    children: Ints
    fixed_depth: Flags
    fixed_size: Flags
    depth: Ints
    nodes: Ints


@functools.lru_cache(256)
def _limits_of(shape: Shape) -> tuple[int, ...]:
    return tuple(getattr(shape, name) for name in Limits._fields)


class Selection(NamedTuple):
    sent: Ints  # the likeliest first
    price: float  # the chance that a further node would have to beat, to get a row


class Grower:
    def __init__(self, forest: Forest, backend: Backend) -> None:
        """`backend` works where the forest's arrays lie."""
        self._forest = forest
        self._backend = backend
        self.calibration = Calibration()
        self.prices = Prices(DraftParams())
        self._other_rows = 0  # of the coming pass, beside the proposals' nodes
        self.steps: list[DraftStep] = []
        self.read_shapes()

    def read_shapes(self) -> None:
        """To be called when a sequence has come or gone."""
        sequences = self._forest.sequences
        rows = np.array([_limits_of(sequence.shape) for sequence in sequences], np.int64)
        width, children, fixed_depth, fixed_size, depth, nodes = rows.reshape(-1, len(Limits._fields)).T.copy()
        self.limits = Limits(width, children, fixed_depth > 0, fixed_size > 0, depth, nodes)
        self.sampled = np.array([sequence.sampler.rules.temperature > 0 for sequence in sequences], np.bool_)
        self._has_grammars = any(sequence.sampler.parsed is not None for sequence in sequences)

    def start_round(self, params: DraftParams, other_rows: int) -> None:
        if params != self.prices.params:
            self.prices = Prices(params)
        self._other_rows = other_rows

    def score(self, drafter: NodeDrafter, nodes: Ints) -> None:
        """Has the drafter rank the tokens after each node, to plan with."""
        depths = self._forest.nodes.depth[nodes]
        needs_parents = bool(drafter.taps) and not drafter.drafts_blocks
        for step in [nodes[depths == depth] for depth in np.unique(depths)] if needs_parents else [nodes]:
            start_s = time.perf_counter()
            self._guess(drafter, step, "plan")
            self._note_step(drafter, step, "plan", start_s)

    def revise_chances(self, proposed: Ints) -> None:
        """For proposals whose nodes have all been scored anew. `proposed` has parents before their children."""
        forest, nodes = self._forest, self._forest.nodes
        children = proposed[nodes.depth[proposed] > 0]
        rows = nodes.guess[nodes.parent[children]]
        odds = (forest.odds[rows] * (forest.guesses.tokens[rows] == nodes.token[children, None])).sum(1)
        for child, own in zip(children.tolist(), odds.tolist(), strict=True):
            nodes.chance[child] = nodes.chance[nodes.parent[child]] * max(own, LEAST_CHANCE)

    def grow_ahead(self, drafter: NodeDrafter, seconds: float, rows: int, most_rows: int) -> bool:
        """One step for the cached branches, if any has a node to expand.

        Those whose depth is free share as many of `rows` as can run in `seconds`.
        """
        start_s, nodes = time.perf_counter(), self._forest.nodes
        rows = self.prices.rows_within(seconds, rows)
        frontier = self._frontier(nodes.weight > 0, self.limits)
        if drafter.drafts_blocks and nodes.level[frontier].any():
            # Picking takes next to no time, so the blocks that have run are used up before any more run.
            frontier, rows = frontier[nodes.level[frontier] > 0], most_rows
        is_fixed = self.limits.fixed_depth[nodes.owner[frontier]]
        # What a node adds is of use only if its outcome comes true. Fixed shapes go first, and as wholes.
        price = self.prices.row(self._other_rows) * (nodes.level[frontier] > 0)
        worth = nodes.weight[frontier] * (nodes.chance[frontier] - price)
        worth = np.where(is_fixed, 1 + nodes.weight[frontier], worth)
        quota = np.array([min(most_rows, int(is_fixed.sum()) + rows)])
        chosen = frontier[self._backend.choose(worth, np.zeros(len(frontier), np.int64), quota)]
        if len(chosen):
            self._expand(drafter, chosen, "ahead", start_s)
        return bool(len(chosen))

    def finish(self, drafter: NodeDrafter, growing: Ints, starts: Ints, limits: Limits, must: bool) -> None:
        """Drafts while the verifier waits, until no step is worth its time.

        `starts` are the branches that will be sent, and `growing` those of them that are this drafter's.
        With `must`, each of those gets a first step whatever it costs.
        """
        while len(growing):
            start_s, nodes = time.perf_counter(), self._forest.nodes
            frontier = self._frontier(self._in_branches(growing), limits)
            is_due = limits.fixed_depth[nodes.owner[frontier]]
            if must:
                is_due |= nodes.level[frontier] == 0
            if not is_due.all():
                frontier = self._worth_expanding(frontier, is_due, starts, limits, self._only_picks(drafter, frontier))
            if not len(frontier):
                break
            self._expand(drafter, frontier, "draft", start_s)

    def back_up(self, drafter: NodeDrafter, starts: Ints, limits: Limits) -> None:
        """Grows a chain from each start, with a drafter that takes no time."""
        frontier = starts[limits.depth[self._forest.nodes.owner[starts]] > 0]
        while len(frontier):
            first = len(self._forest)
            self._expand(drafter, frontier, "backup", time.perf_counter())
            if len(self._forest) == first:
                break
            nodes = self._forest.nodes
            owners = nodes.owner[first:]
            pays = nodes.chance[first:] * self.prices.params.acceptance > self.prices.row(self._other_rows)
            goes_on = (nodes.level[first:] < limits.depth[owners]) & (limits.fixed_depth[owners] | pays)
            frontier = first + goes_on.nonzero()[0]

    def select(self, starts: Ints, limits: Limits) -> Selection:
        """The nodes of these branches that are worth verifying."""
        nodes = self._forest.nodes
        drafted = self._in_branches(starts).nonzero()[0]
        owners, levels = nodes.owner[drafted], nodes.level[drafted]
        chances = nodes.chance[drafted] * ((levels > 0) & (levels <= limits.depth[owners]))
        drafted = drafted[self._backend.choose(chances, owners, limits.nodes)]
        # No child is likelier than its parent and ties keep their order, so parents stay first.
        drafted = drafted[(-nodes.chance[drafted]).argsort(kind="stable")]
        owners, is_whole = nodes.owner[drafted], limits.fixed_size.copy()
        is_whole[owners[self._forest.guesses.q[nodes.source[drafted]].astype(np.bool_)]] = True
        is_due = is_whole[owners]
        due, optional = drafted[is_due], drafted[~is_due]
        rows, price = self.prices.buy_rows(nodes.chance[optional], self._other_rows + len(due))
        return Selection(np.concatenate([due, optional[:rows]]), price)

    def _node_prices(self, selection: Selection, limits: Limits) -> Doubles:
        """By sequence. In a proposal that is full, a further node would push out the weakest."""
        owners = self._forest.nodes.owner[selection.sent]
        weakest = np.ones(len(limits.nodes))
        np.minimum.at(weakest, owners, self._forest.nodes.chance[selection.sent])
        is_full = np.bincount(owners, minlength=len(weakest)) >= limits.nodes
        prices: Doubles = np.maximum(weakest * is_full, selection.price * ~limits.fixed_size)
        return prices

    def _in_branches(self, starts: Ints) -> Flags:
        is_start = np.zeros(len(self._forest), np.bool_)
        is_start[starts] = True
        return is_start[self._forest.nodes.branch]

    def _frontier(self, among: Flags, limits: Limits) -> Ints:
        """The nodes that each branch would expand next."""
        nodes = self._forest.nodes
        unexpanded = (among & (nodes.guess < 0)).nonzero()[0]
        owners, branches = nodes.owner[unexpanded], nodes.branch[unexpanded]
        progress = np.where(limits.fixed_depth[owners], nodes.steps[branches], nodes.level[unexpanded])
        chances = nodes.chance[unexpanded] * (progress < limits.depth[owners])
        return unexpanded[self._backend.choose(chances, branches, limits.width[nodes.owner])]

    def _worth_expanding(self, frontier: Ints, is_due: Flags, starts: Ints, limits: Limits, is_pick: bool) -> Ints:
        """The nodes that pay for their rows in a step, if together they pay for the step."""
        nodes, prices = self._forest.nodes, self.prices
        owners, chances = nodes.owner[frontier], nodes.chance[frontier]
        row_prices = self._node_prices(self.select(starts, limits), limits)[owners]
        gains = expansion_gain(chances, row_prices, prices.params.acceptance, limits.children[owners])
        gains[is_due] = np.inf
        price_of = prices.pick if is_pick else prices.step
        pays = gains > (price_of(len(frontier)) - price_of(1)) / len(frontier)
        return frontier[pays] if gains[pays].sum() > price_of(int(pays.sum())) else frontier[:0]

    def _expand(self, drafter: NodeDrafter, frontier: Ints, kind: str, start_s: float) -> None:
        """Runs one draft step, and adds each node's likeliest tokens as its children."""
        forest, limits = self._forest, self.limits
        frontier, guesses, odds = self._guess(drafter, frontier, kind)
        nodes = forest.nodes
        owners = nodes.owner[frontier]
        most = min(forest.candidates, int(limits.children[owners].max())) if drafter.has_rivals else 1
        chances = nodes.chance[frontier, None] * odds[:, :most]
        is_child = (chances >= LEAST_CHANCE) | limits.fixed_size[owners, None]
        is_child[:, 0] = True
        is_child &= (guesses.tokens[:, :most] >= 0) & (np.arange(most) < limits.children[owners, None])
        rows, ranks = is_child.nonzero()
        nodes.steps[nodes.branch[frontier]] += 1
        forest.add_children(frontier[rows], guesses.tokens[rows, ranks], np.maximum(_TINY, chances[rows, ranks]))
        self._note_step(drafter, frontier, kind, start_s)

    def _note_step(self, drafter: NodeDrafter, nodes: Ints, kind: str, start_s: float) -> None:
        """For a drafter of blocks, the rows of a step that runs the model are its blocks."""
        is_pick, rows = self._only_picks(drafter, nodes), len(nodes)
        if drafter.drafts_blocks and not is_pick:
            rows = int((self._forest.nodes.level[nodes] == 0).sum())
        self.steps.append(DraftStep(kind, rows, start_s, time.perf_counter(), is_pick))

    def _only_picks(self, drafter: NodeDrafter, nodes: Ints) -> bool:
        return drafter.drafts_blocks and bool(self._forest.nodes.level[nodes].all())

    def _guess(self, drafter: NodeDrafter, nodes: Ints, kind: str) -> tuple[Ints, Guesses, np.ndarray]:
        """The nodes in order of sequence, with their guesses and the odds of each listed token."""
        forest = self._forest
        nodes = nodes[forest.nodes.owner[nodes].argsort(kind="stable")]
        owners = forest.nodes.owner[nodes]
        guesses = drafter.guess(forest, nodes, proposing=kind != "plan")
        if self._has_grammars:
            self._drop_illegal(guesses, nodes)
        odds = self.calibration.odds(guesses, self.sampled[owners], from_backup=kind == "backup")
        forest.note_guesses(nodes, guesses, odds)
        return nodes, guesses, odds

    def _drop_illegal(self, guesses: Guesses, nodes: Ints) -> None:
        """A drafter without a model knows nothing of grammars."""
        forest = self._forest
        for row, node in enumerate(nodes.tolist()):
            sampler, token = forest.sequences[forest.nodes.owner[node]].sampler, int(guesses.tokens[row, 0])
            if sampler.parsed is None or token < 0 or guesses.q[row] is not None:
                continue
            if not sampler.parsed.along(forest.path(node)).admits(token, sampler.rules.end_ids):
                guesses.tokens[row], guesses.scores[row] = -1, -np.inf
