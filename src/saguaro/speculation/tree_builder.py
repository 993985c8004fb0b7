"""Grows the draft trees' branches best first, and picks the nodes that are worth sending.

A node's *path probability* is that of its whole path being accepted, so it is also the number of tokens that the node
is expected to yield. To *expand* a node is to run the drafter on it and add its likeliest tokens as children. A draft
step expands the *frontier*, which is the likeliest unexpanded nodes of each branch, all in one batch.

Where the user has not fixed a proposal's depth or size, it grows for as long as that pays. A *price* (prices.py) is
the time of a row or a step, counted in tokens, so that it can be compared with a path probability.

Every decision about a position is taken before its token is drawn, unless the token carries no q.
Dropping a token that was drawn from a q would bias the output.
"""

import functools
import time
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.ops.top_k import top_k_by_group
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.calibration import Calibration
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.messages import DraftStep
from saguaro.speculation.prices import Prices
from saguaro.speculation.trees import DraftTrees
from saguaro.theory.trees import expansion_gain

# Where the size is free, a candidate that is less likely than this does not become a node.
MIN_PATH_PROB = 0.004
# The least path probability that a node is given, since `top_k_by_group` never picks a score of 0.
_TINY = 1e-300


class Limits(NamedTuple):
    """The fields of each sequence's `TreeConfig`, as arrays with an entry for each sequence."""

    width: Ints
    children: Ints
    fixed_depth: Flags
    fixed_size: Flags
    depth: Ints
    nodes: Ints

    def within(self, depth: Ints, token_budget: Ints) -> "Limits":
        """These limits, cut down to the depth and the number of nodes that one round allows."""
        nodes = np.minimum(token_budget, self.nodes)
        return self._replace(depth=np.minimum(np.minimum(depth, self.depth), nodes), nodes=nodes)


@functools.lru_cache(256)
def _limits_of(tree_config: TreeConfig) -> tuple[int, ...]:
    return tuple(getattr(tree_config, name) for name in Limits._fields)


class Selection(NamedTuple):
    sent: Ints  # the likeliest first
    price: float  # the path probability that a further node would have to beat, to get a row


class TreeBuilder:
    def __init__(self, trees: DraftTrees) -> None:
        self._trees = trees
        self.calibration = Calibration()
        self.prices = Prices(DraftParams())
        self._other_rows = 0  # of the coming pass, beside the proposals' nodes
        self.steps: list[DraftStep] = []
        self.read_sequences()

    def read_sequences(self) -> None:
        """Brings the arrays by sequence up to date. Call it when a sequence has come or gone."""
        sequences = self._trees.sequences
        rows = np.array([_limits_of(sequence.tree_config) for sequence in sequences], np.int64)
        width, children, fixed_depth, fixed_size, depth, nodes = rows.reshape(-1, len(Limits._fields)).T.copy()
        self.limits = Limits(width, children, fixed_depth > 0, fixed_size > 0, depth, nodes)
        self.sampled = np.array([sequence.sampler.sampling_params.temperature > 0 for sequence in sequences], np.bool_)
        self._has_grammars = any(sequence.sampler.parsed is not None for sequence in sequences)

    def start_round(self, params: DraftParams, other_rows: int) -> None:
        if params != self.prices.params:
            self.prices = Prices(params)
        self._other_rows = other_rows

    def has_fixed_depth(self, starts: Ints) -> Flags:
        """For each of these branches, whether its depth is settled, so that it cannot be sent half grown."""
        return self.limits.fixed_depth[self._trees.nodes.seq_index[starts]]

    def score(self, drafter: NodeDrafter, nodes: Ints) -> None:
        """Has the drafter rank the tokens after each node, to plan with. It adds no children."""
        for step in drafter.split_into_steps(self._trees, nodes):
            start_s = time.perf_counter()
            self._run_drafter(drafter, step, "plan")
            self._note_step(drafter, step, "plan", start_s)

    def revise_path_probs(self, proposed: Ints) -> None:
        """Follows a drafter that has scored its own proposals anew. `proposed` has parents before children."""
        trees, nodes = self._trees, self._trees.nodes
        children = proposed[nodes.depth[proposed] > 0]
        children = children[nodes.candidate_row[nodes.parent[children]] != nodes.source_row[children]]
        if not len(children):
            return
        rows = nodes.candidate_row[nodes.parent[children]]
        is_own_token = trees.candidates.tokens[rows] == nodes.token[children, None]
        token_probs = np.where(is_own_token, trees.token_probs[rows], 0).sum(1)
        for child, own in zip(children.tolist(), token_probs.tolist(), strict=True):
            nodes.path_prob[child] = nodes.path_prob[nodes.parent[child]] * max(own, MIN_PATH_PROB)

    def grow_ahead(self, drafter: NodeDrafter, seconds: float, rows: int, max_rows: int) -> bool:
        """Runs one step for the branches in the speculation cache, and says whether any had a node to expand.

        Branches of a fixed depth always take part. The others share as many of `rows` as can run in `seconds`.
        """
        start_s = time.perf_counter()
        nodes = self._trees.nodes
        rows = self.prices.rows_within(seconds, rows)
        frontier = self._frontier(nodes.is_cached, self.limits)
        needs_pass = self._needs_pass(drafter, frontier)
        if not needs_pass.all():
            # Picking takes next to no time, so the passes that have run are used up before any more run.
            frontier = frontier[~needs_pass]
            rows = max_rows
        is_fixed = self.limits.fixed_depth[nodes.seq_index[frontier]]
        # A node is worth its path probability less the price of its row, and that only if its outcome comes true.
        # A branch's start is the bonus token, whose row the target runs anyway.
        price = np.where(nodes.level[frontier] > 0, self.prices.row(self._other_rows), 0.0)
        worth = nodes.weight[frontier] * (nodes.path_prob[frontier] - price)
        # Branches of a fixed depth rank above all others, each with all of its nodes together.
        worth = np.where(is_fixed, 1 + nodes.weight[frontier], worth)
        quota = np.array([min(max_rows, int(is_fixed.sum()) + rows)])
        chosen = frontier[top_k_by_group(worth, np.zeros(len(frontier), np.int64), quota)]
        if len(chosen):
            self._expand(drafter, chosen, "ahead", start_s)
        return bool(len(chosen))

    def finish(self, drafter: NodeDrafter, growing: Ints, starts: Ints, limits: Limits, force_first_step: bool) -> None:
        """Drafts while the verifier waits, until no step is worth its time.

        `starts` are the branches that will be sent, and `growing` those of them that are this drafter's.
        With `force_first_step`, each of those gets a first step whatever it costs. So it does if that step's pass
        drafts several levels, since it is then worth more than one step seems to be.
        """
        while len(growing):
            start_s = time.perf_counter()
            nodes = self._trees.nodes
            frontier = self._frontier(self._in_branches(growing), limits)
            is_forced = limits.fixed_depth[nodes.seq_index[frontier]]
            if force_first_step or drafter.levels_per_pass > 1:
                is_forced |= nodes.level[frontier] == 0
            if not is_forced.all():
                is_pick = not self._needs_pass(drafter, frontier).any()
                frontier = self._worth_expanding(frontier, is_forced, starts, limits, is_pick)
            if not len(frontier):
                break
            self._expand(drafter, frontier, "draft", start_s)

    def grow_chains(self, fast_backup: NodeDrafter, starts: Ints, limits: Limits) -> None:
        """Grows a chain from each start. The steps take no time, so it goes on while a further token is worth a row."""
        frontier = starts[limits.depth[self._trees.nodes.seq_index[starts]] > 0]
        while len(frontier):
            first_new = len(self._trees)
            self._expand(fast_backup, frontier, "backup", time.perf_counter())
            if len(self._trees) == first_new:
                break
            nodes = self._trees.nodes
            seq_indices = nodes.seq_index[first_new:]
            pays = nodes.path_prob[first_new:] * self.prices.params.acceptance > self.prices.row(self._other_rows)
            goes_on = (nodes.level[first_new:] < limits.depth[seq_indices]) & (limits.fixed_depth[seq_indices] | pays)
            frontier = first_new + goes_on.nonzero()[0]

    def select(self, starts: Ints, limits: Limits) -> Selection:
        """The nodes of these branches that are worth verifying."""
        nodes = self._trees.nodes
        drafted = self._in_branches(starts).nonzero()[0]
        seq_indices, levels = nodes.seq_index[drafted], nodes.level[drafted]
        may_be_sent = (levels > 0) & (levels <= limits.depth[seq_indices])
        path_probs = np.where(may_be_sent, nodes.path_prob[drafted], 0.0)
        drafted = drafted[top_k_by_group(path_probs, seq_indices, limits.nodes)]
        # No child is likelier than its parent and ties keep their order, so parents stay first.
        drafted = drafted[(-nodes.path_prob[drafted]).argsort(kind="stable")]
        seq_indices = nodes.seq_index[drafted]

        # A proposal is sent whole if its size is fixed, or if any of its tokens was drawn from a q.
        has_q = self._trees.candidates.q[nodes.source_row[drafted]].astype(np.bool_)
        is_sent_whole = limits.fixed_size.copy()
        is_sent_whole[seq_indices[has_q]] = True
        is_forced = is_sent_whole[seq_indices]
        forced, optional = drafted[is_forced], drafted[~is_forced]
        rows, price = self.prices.buy_rows(nodes.path_prob[optional], self._other_rows + len(forced))
        return Selection(np.concatenate([forced, optional[:rows]]), price)

    def _node_prices(self, selection: Selection, limits: Limits) -> Doubles:
        """For each sequence, the path probability that a further node must beat in order to be sent."""
        seq_indices = self._trees.nodes.seq_index[selection.sent]
        weakest = np.ones(len(limits.nodes))
        np.minimum.at(weakest, seq_indices, self._trees.nodes.path_prob[selection.sent])
        is_full = np.bincount(seq_indices, minlength=len(weakest)) >= limits.nodes
        # In a full proposal it has to push out the weakest node. Where the size is free, it has to pay for its row.
        to_push_out = np.where(is_full, weakest, 0.0)
        to_pay_for_row = np.where(limits.fixed_size, 0.0, selection.price)
        prices: Doubles = np.maximum(to_push_out, to_pay_for_row)
        return prices

    def _in_branches(self, starts: Ints) -> Flags:
        """For each node, whether it lies in one of these branches."""
        is_start = np.zeros(len(self._trees), np.bool_)
        is_start[starts] = True
        return is_start[self._trees.nodes.branch]

    def _frontier(self, among: Flags, limits: Limits) -> Ints:
        """Of the marked nodes, the likeliest unexpanded ones in each branch, as many as its width."""
        nodes = self._trees.nodes
        unexpanded = (among & (nodes.candidate_row < 0)).nonzero()[0]
        seq_indices, branches = nodes.seq_index[unexpanded], nodes.branch[unexpanded]
        # A fixed depth limits a branch's number of steps. A free one limits only how deep a node may lie.
        progress = np.where(limits.fixed_depth[seq_indices], nodes.steps[branches], nodes.level[unexpanded])
        path_probs = np.where(progress < limits.depth[seq_indices], nodes.path_prob[unexpanded], 0.0)
        return unexpanded[top_k_by_group(path_probs, branches, limits.width[nodes.seq_index])]

    def _worth_expanding(self, frontier: Ints, is_forced: Flags, starts: Ints, limits: Limits, is_pick: bool) -> Ints:
        """The nodes that pay for their rows in a draft step. It is none, unless together they pay for the step."""
        nodes, prices = self._trees.nodes, self.prices
        seq_indices, path_probs = nodes.seq_index[frontier], nodes.path_prob[frontier]
        node_prices = self._node_prices(self.select(starts, limits), limits)[seq_indices]
        gains = expansion_gain(path_probs, node_prices, prices.params.acceptance, limits.children[seq_indices])
        gains[is_forced] = np.inf
        step_price = prices.pick if is_pick else prices.step
        draft_row_price = (step_price(len(frontier)) - step_price(1)) / len(frontier)
        pays = gains > draft_row_price
        is_worth_a_step = gains[pays].sum() > step_price(int(pays.sum()))
        return frontier[pays] if is_worth_a_step else frontier[:0]

    def _expand(self, drafter: NodeDrafter, frontier: Ints, kind: str, start_s: float) -> None:
        """Runs one draft step, and adds each node's likeliest tokens as its children."""
        frontier, candidates, token_probs = self._run_drafter(drafter, frontier, kind)
        self._trees.nodes.steps[self._trees.nodes.branch[frontier]] += 1
        self._add_children(frontier, candidates.tokens[:, : drafter.max_children], token_probs)
        self._note_step(drafter, frontier, kind, start_s)

    def _add_children(self, parents: Ints, tokens: Ints, token_probs: np.ndarray) -> None:
        """`tokens` has a row of candidates for each parent."""
        nodes, limits = self._trees.nodes, self.limits
        seq_indices = nodes.seq_index[parents]
        children = min(tokens.shape[1], int(limits.children[seq_indices].max()))
        path_probs = nodes.path_prob[parents, None] * token_probs[:, :children]
        is_child = (path_probs >= MIN_PATH_PROB) | limits.fixed_size[seq_indices, None]
        is_child[:, 0] = True  # the drafter's own choice, however unlikely
        is_child &= (tokens[:, :children] >= 0) & (np.arange(children) < limits.children[seq_indices, None])
        rows, ranks = is_child.nonzero()
        self._trees.add_children(parents[rows], tokens[rows, ranks], np.maximum(_TINY, path_probs[rows, ranks]))

    def _note_step(self, drafter: NodeDrafter, nodes: Ints, kind: str, start_s: float) -> None:
        """Records a step for the engine's estimates. If it ran the model, only the nodes that needed that count."""
        passed = int(self._needs_pass(drafter, nodes).sum())
        self.steps.append(DraftStep(kind, passed or len(nodes), start_s, time.perf_counter(), is_pick=not passed))

    def _needs_pass(self, drafter: NodeDrafter, nodes: Ints) -> Flags:
        """For each node, whether the drafter has to run its model, rather than pick from an earlier pass."""
        needs_pass: Flags = self._trees.nodes.level[nodes] % drafter.levels_per_pass == 0
        return needs_pass

    def _run_drafter(self, drafter: NodeDrafter, nodes: Ints, kind: str) -> tuple[Ints, Candidates, np.ndarray]:
        """Runs the drafter. Returns the nodes in order of sequence, their candidates, and the probability of each."""
        trees = self._trees
        nodes = nodes[trees.nodes.seq_index[nodes].argsort(kind="stable")]
        seq_indices = trees.nodes.seq_index[nodes]
        candidates = drafter.candidates_after(trees, nodes, proposing=kind != "plan")
        if self._has_grammars:
            self._drop_illegal(candidates, nodes)
        if drafter.gives_probabilities:
            token_probs = np.exp(candidates.scores)
        else:
            token_probs = self.calibration.token_probs(candidates, self.sampled[seq_indices], kind == "backup")
        trees.note_candidates(nodes, candidates, token_probs)
        return nodes, candidates, token_probs

    def _drop_illegal(self, candidates: Candidates, nodes: Ints) -> None:
        """Empties the candidates of each choice that a grammar forbids. A drafter without a model knows no grammar."""
        trees = self._trees
        for row, node in enumerate(nodes.tolist()):
            sampler = trees.sequences[trees.nodes.seq_index[node]].sampler
            token = int(candidates.tokens[row, 0])
            if sampler.parsed is None or token < 0 or candidates.q[row] is not None:
                continue
            if not sampler.parsed.along(trees.path(node)).admits(token, sampler.sampling_params.end_ids):
                candidates.tokens[row] = -1
                candidates.scores[row] = -np.inf
