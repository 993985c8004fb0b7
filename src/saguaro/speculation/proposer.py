"""Turns the outcome of a verification into the next proposal. SD (inline.py) and SSD (ahead.py) share these steps.

1. `look_up` finds each outcome's branch in the speculation cache, or starts an empty one on a miss.
2. `copy` drafts where the text plainly repeats. `finish` has the primary drafter grow the other branches, while the
   verifier waits.
3. `select` cuts a proposal from each branch.
4. `adopt` appends the verified tokens, and makes the proposal its sequence's whole tree.

trees.py explains nodes and branches.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Flags, Ints, taken
from saguaro.grammars.compiler import DraftGrammars
from saguaro.sampling.state import Sampler
from saguaro.speculation.cache import SpeculationCache
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.drafter import Adoption, NodeDrafter
from saguaro.speculation.messages import Accuracy, DraftRequest, DraftStep, Open, Report
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.tree_builder import Limits, TreeBuilder
from saguaro.speculation.trees import DraftSequence, DraftTrees


class Outcomes(NamedTuple):
    """A round's outcomes, as nodes of the draft trees. Each field but `limits` has an entry for each request."""

    seq_indices: Ints
    verified: list[list[int]]  # the accepted tokens, then the bonus token
    paths: list[list[int]]  # the old root and the accepted nodes
    starts: Ints  # the bonus token's node, at which the next proposal's branch starts
    is_hit: Flags  # that branch was in the speculation cache
    has_fixed_depth: Flags
    limits: Limits  # of this round's proposals


class Proposals(NamedTuple):
    """Those that follow a round's outcomes."""

    outcomes: Outcomes
    each: list[Proposal]
    nodes: Ints  # of all their tokens


class Proposer:
    def __init__(
        self,
        primary: NodeDrafter,
        num_candidates: int,
        backups: Iterable[NodeDrafter] = (),
        grammars: DraftGrammars | None = None,
        allows_trees: bool = True,
        make_builder: Callable[[DraftTrees], TreeBuilder] = TreeBuilder,
        copier: NodeDrafter | None = None,
    ) -> None:
        """Without `allows_trees`, a proposal whose size is free is a chain. Without `grammars`, drafts ignore them.

        `copier` is a fast drafter that goes before the primary wherever it is sure. It may be one of the backups.
        """
        self.grows_trees = allows_trees and primary.max_children > 1
        self.primary = primary
        self.trees = DraftTrees(num_candidates)
        self.cache = SpeculationCache(self.trees)
        self.builder = make_builder(self.trees)
        self._copier = copier
        self._drafters = list(dict.fromkeys([primary, *backups, *filter(None, [copier])]))
        self._grammars = grammars or DraftGrammars(None)
        self._seq_indices: dict[int, int] = {}  # by a sequence's number
        self._accuracy = Accuracy()

    def open(self, message: Open) -> None:
        sampling_params, tree_config = message.sampling_params, message.tree_config
        sampler = Sampler(sampling_params, message.prompt, self._grammars.open(sampling_params.grammar))
        for token in message.output:
            sampler.advance(token)
        if not (self.grows_trees or tree_config.fixed_size):
            tree_config = TreeConfig.chain(tree_config.depth, fixed=False)
        tokens = message.prompt + message.output
        sequence = DraftSequence(message.sequence, tokens, sampler, tree_config, message.salt, message.images)
        self._seq_indices[sequence.number] = len(self.trees.sequences)
        self.trees.open(sequence)
        self.builder.read_sequences()
        for drafter in self._drafters:
            drafter.open(sequence)

    def close(self, number: int) -> None:
        sequence = self.trees.sequences[self._seq_indices[number]]
        self.trees.close(sequence)
        self._seq_indices = {other.number: seq_index for seq_index, other in enumerate(self.trees.sequences)}
        sequence.sampler.close()
        self._grammars.close(sequence.sampler.sampling_params.grammar)
        self.builder.read_sequences()
        for drafter in self._drafters:
            drafter.close(self.trees, sequence)

    def look_up(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int) -> Outcomes:
        """Finds each outcome's branch in the speculation cache. A miss gets a new, empty branch."""
        trees = self.trees
        self.builder.start_round(params, other_rows)
        seq_indices = np.array([self._seq_indices[request.sequence] for request in requests], np.int64)
        verified = [request.verified for request in requests]
        paths = list(map(self._accepted_path, seq_indices.tolist(), verified))
        # These have an entry for each sequence, which stays -1 for one that has no request.
        last_accepted, bonus, depth, token_budget = np.full((4, len(trees.sequences)), -1)
        last_accepted[seq_indices] = [path[-1] for path in paths]
        bonus[seq_indices] = [tokens[-1] for tokens in verified]
        depth[seq_indices] = [request.depth for request in requests]
        token_budget[seq_indices] = [request.token_budget for request in requests]

        starts = self.cache.look_up(last_accepted, bonus)
        is_hit = starts[seq_indices] >= 0
        missed = seq_indices[~is_hit]
        if len(missed):
            starts[missed] = trees.start_branches(last_accepted[missed], bonus[missed], np.zeros(len(missed)))
        self.cache.free_other_branches(starts)
        limits = self.builder.limits.within(depth, token_budget)
        starts = starts[seq_indices]
        return Outcomes(seq_indices, verified, paths, starts, is_hit, self.builder.has_fixed_depth(starts), limits)

    def copy(self, outcomes: Outcomes) -> Flags:
        """Has the copier draft for the outcomes that it is sure of, and returns which they are."""
        if self._copier is None:
            return np.zeros_like(outcomes.is_hit)
        is_copied = self._copier.is_sure(self.trees, outcomes.starts) & ~outcomes.has_fixed_depth
        if is_copied.any():
            # A branch that the primary has begun makes way for a new one.
            is_begun = is_copied & outcomes.is_hit
            nodes, begun = self.trees.nodes, outcomes.starts[is_begun]
            outcomes.starts[is_begun] = self.trees.start_branches(
                nodes.parent[begun], nodes.token[begun], np.zeros(len(begun))
            )
            self.builder.grow_chains(self._copier, outcomes.starts[is_copied], outcomes.limits)
        return is_copied

    def finish(self, outcomes: Outcomes, is_awaited: Flags, force_first_step: bool) -> None:
        """Has the primary grow the awaited outcomes' branches, for as long as that is worth the verifier's wait."""
        growing = outcomes.starts[is_awaited & self.is_ready()[outcomes.seq_indices]]
        self.builder.finish(self.primary, growing, outcomes.starts, outcomes.limits, force_first_step)

    def select(self, outcomes: Outcomes, from_backup: Flags) -> Proposals:
        """Makes a proposal of each branch's nodes that are worth verifying. `from_backup` only labels it."""
        trees, nodes = self.trees, self.trees.nodes
        sent = self.builder.select(outcomes.starts, outcomes.limits).sent
        sent = sent[nodes.seq_index[sent].argsort(kind="stable")]
        seq_indices = nodes.seq_index[sent]
        # The nodes of the sequence s are sent[bounds[s] : bounds[s + 1]].
        bounds = seq_indices.searchsorted(np.arange(len(trees.sequences) + 1))
        # A proposal names a parent by its index among the proposal's own nodes, and the branch's start by -1.
        indices = np.full(len(trees), -1)
        indices[sent] = np.arange(len(sent)) - bounds[seq_indices]
        tokens = nodes.token[sent].tolist()
        parents = indices[nodes.parent[sent]].tolist()
        distributions = trees.candidates.q[nodes.source_row[sent]].tolist()
        offsets = bounds.tolist()
        proposals = []
        labels = zip(outcomes.seq_indices.tolist(), outcomes.is_hit.tolist(), from_backup.tolist(), strict=True)
        for seq_index, is_hit, is_from_backup in labels:
            own = slice(offsets[seq_index], offsets[seq_index + 1])
            q = distributions[own]
            # An outcome is neither a hit nor a miss if nothing had been cached for its sequence.
            hit = is_hit if trees.sequences[seq_index].is_planned else None
            proposals.append(Proposal(tokens[own], parents[own], q if any(q) else [], hit, is_from_backup))
        return Proposals(outcomes, proposals, sent)

    def adopt(self, proposals: Proposals) -> None:
        """Commits the outcomes, and drops every branch but those that were sent."""
        trees, outcomes = self.trees, proposals.outcomes
        self._learn_from(outcomes)
        adoptions = []
        each = zip(outcomes.seq_indices.tolist(), outcomes.paths, outcomes.verified, proposals.each, strict=True)
        for seq_index, path, verified, proposal in each:
            trees.sequences[seq_index].advance(verified, proposal)
            adoptions.append(Adoption(seq_index, trees.nodes.slot[path].tolist()))
        trees.adopt(outcomes.starts, proposals.nodes)
        for drafter in self._drafters:
            drafter.adopt(trees, adoptions)

    def is_ready(self) -> Flags:
        """By sequence: whether the primary has read enough of it to draft."""
        return np.array(list(map(self.primary.is_ready, self.trees.sequences)), np.bool_)

    def catch_up(self, tokens: int, leave: int = 0) -> bool:
        """Has the primary read up to `tokens` of the backlogs that are longer than `leave`, the shortest first.

        Says whether it read any.
        """
        left = tokens
        for sequence in sorted(self.trees.sequences, key=self.primary.backlog):
            backlog = self.primary.backlog(sequence)
            if not left or backlog <= leave:
                continue
            count = min(left, backlog)
            start_s = time.perf_counter()
            if self.primary.catch_up(sequence, count):
                self.builder.steps.append(DraftStep("prefill", count, start_s, time.perf_counter()))
                left -= count
        return left < tokens

    def take_report(self) -> Report:
        report = Report(self.builder.steps, self._accuracy)
        self.builder.steps = []
        self._accuracy = Accuracy()
        return report

    def _accepted_path(self, seq_index: int, verified: list[int]) -> list[int]:
        """Returns the root and the nodes of the accepted tokens, and adds any that the tree lacks."""
        accepted = verified[:-1]
        root = int(self.trees.roots[seq_index])
        indices = self.trees.sequences[seq_index].proposal.path_of(accepted)
        path = [root, *(root + 1 + index for index in indices)]
        # Nodes are lacking just after a restart, when the accepted tokens are from the last speculator's proposal.
        for token in accepted[len(path) - 1 :]:
            path += self.trees.start_branches(np.array(path[-1:]), np.array([token]), np.zeros(1)).tolist()
        return path

    def _learn_from(self, outcomes: Outcomes) -> None:
        """Compares the candidates after each node of an accepted path with the token that the target chose there."""
        trees, nodes = self.trees, self.trees.nodes
        visited = np.array([node for path in outcomes.paths for node in path], np.int64)
        tokens = np.array([token for verified in outcomes.verified for token in verified], np.int64)
        is_scored = nodes.candidate_row[visited] >= 0
        # A fast drafter's proposal has the primary's candidates only once its outcomes have been planned.
        is_planned = np.array([sequence.is_planned for sequence in trees.sequences], np.bool_)
        is_scored &= ~trees.from_backup(visited) | is_planned[nodes.seq_index[visited]]
        self._accuracy += self.primary.accuracy(trees, visited[is_scored], tokens[is_scored])

        # Planning replaces a fast backup's candidates after a node with the primary's. The backup's are still the
        # source of the child that it made, and in a chain that child is the next node.
        children = np.minimum(visited + 1, len(trees) - 1)
        has_child = (nodes.parent[children] == visited) & (nodes.level[children] > 0)
        is_backups = has_child & trees.from_backup(visited)

        rows = np.concatenate([nodes.candidate_row[visited[is_scored]], nodes.source_row[children[is_backups]]])
        judged = np.concatenate([np.flatnonzero(is_scored), np.flatnonzero(is_backups)])
        from_backup = np.arange(len(judged)) >= is_scored.sum()
        sampled = self.builder.sampled[nodes.seq_index[visited[judged]]]
        self.builder.calibration.learn(taken(trees.candidates, rows), sampled, from_backup, tokens[judged])
