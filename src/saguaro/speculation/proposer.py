"""Turns the outcome of a verification into the next proposal. SD (inline.py) and SSD (ahead.py) share these steps.

1. `look_up` finds each outcome's branch in the speculation cache, or starts an empty one on a miss.
2. The caller has the grower (tree_builder.py) finish those branches.
3. `answer` cuts a proposal from each branch.
4. `adopt` appends the verified tokens, and makes the proposal its sequence's whole tree.

speculation/trees.py explains nodes, branches and owners.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Flags, Ints, taken
from saguaro.grammars.compiler import Grammars
from saguaro.grammars.prefix import Prefix
from saguaro.grammars.thread import GrammarThread
from saguaro.ops.backend import Backend
from saguaro.ops.cpu import CpuBackend
from saguaro.sampling.state import Sampler
from saguaro.speculation.cache import SpeculationCache
from saguaro.speculation.drafter import Adoption, NodeDrafter
from saguaro.speculation.messages import DraftParams, DraftRequest, DraftStep, Open, Report, States
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.tree_builder import Limits, TreeBuilder
from saguaro.speculation.trees import DraftSequence, DraftTrees, states_of
from saguaro.theory.trees import TreeConfig

# A sequence's backlog is the verified tokens that the draft has yet to read. Up to this many are read within its
# next draft step. A sequence with more gets empty proposals until the draft has caught up, so that it delays nobody.
CHUNK = 32
# The same for a head. It can start on a prompt only once the target has read it, but then reads many times faster.
HEAD_CHUNK = 256


class Outcomes(NamedTuple):
    """A round's outcomes, as places in the forest. Each field but `limits` has an entry for each ask."""

    requests: Sequence[DraftRequest]
    seq_indices: Ints  # the sequence's place in the forest
    paths: list[list[int]]  # the old root and the accepted nodes
    starts: Ints  # the bonus token's node, at which the next proposal's branch starts
    is_hit: Flags  # that branch was in the speculation cache
    limits: Limits  # of this round's proposals


class Answer(NamedTuple):
    """The proposals that follow a round's outcomes."""

    outcomes: Outcomes
    proposals: list[Proposal]
    nodes: Ints  # where the proposals' tokens lie in the forest


class Proposer:
    def __init__(
        self,
        primary: NodeDrafter,
        num_candidates: int,
        others: Iterable[NodeDrafter] = (),
        grammars: Grammars | None = None,
        trees: bool = True,
        make_builder: Callable[[DraftTrees, Backend], TreeBuilder] = TreeBuilder,
    ) -> None:
        """`candidates` is how many tokens a guess ranks, and `others` are the drafters beside the primary.

        Without `trees`, a proposal whose shape is free is a chain.
        """
        self.grows_trees = trees and primary.has_rivals
        self.primary = primary
        self.trees = DraftTrees(num_candidates)
        self.cache = SpeculationCache(self.trees)
        self.builder = make_builder(self.trees, CpuBackend())
        self._drafters = [primary, *others]
        self._grammars = grammars
        self._grammar_threads: dict[str, GrammarThread] = {}  # by grammar, so that the samples of a request share one
        self._seq_indices: dict[int, int] = {}  # by the engine's number of a sequence: its place in the forest
        self._report = Report()

    def open(self, message: Open) -> None:
        sampler = Sampler(message.sampling_params, message.prompt, self._start_grammar(message.sampling_params.grammar))
        for token in message.output:
            sampler.advance(token)
        tree_config = message.tree_config
        if not (self.grows_trees or tree_config.fixed_size):
            tree_config = TreeConfig.chain(tree_config.depth, fixed=False)
        sequence = DraftSequence(message.prompt + message.output, sampler, tree_config, message.salt)
        self._seq_indices[message.sequence] = len(self._seq_indices)
        self.trees.open(sequence)
        self._review_grammar_threads()
        self.builder.read_tree_configs()
        for drafter in self._drafters:
            drafter.open(sequence)

    def close(self, number: int) -> None:
        sequence = self.trees.sequences[self._seq_indices.pop(number)]
        self._seq_indices = {other: seq_index for seq_index, other in enumerate(self._seq_indices)}
        self.trees.close(sequence)
        sequence.sampler.close()
        self._review_grammar_threads()
        self.builder.read_tree_configs()
        for drafter in self._drafters:
            drafter.close(self.trees, sequence)

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        report.steps, self.builder.steps = self.builder.steps, []
        return report

    def wanted_states(self) -> dict[int, int]:
        if not self.primary.aux_layers:
            return {}
        received = {
            number: states_of(self.trees.sequences[seq_index]) for number, seq_index in self._seq_indices.items()
        }
        return {number: states.end for number, states in received.items() if states.wants_more}

    def give_states(self, given: Iterable[States]) -> None:
        for message in given:
            states = states_of(self.trees.sequences[self._seq_indices[message.sequence]])
            states.extend(message.start, message.data)
            states.pages = message.pages

    def is_ready(self) -> Flags:
        """By sequence: whether the primary has read enough of it to draft."""
        primary = self.primary
        max_backlog = HEAD_CHUNK if primary.aux_layers else CHUNK
        ready = [primary.has_states(one) and primary.backlog(one) <= max_backlog for one in self.trees.sequences]
        return np.array(ready, np.bool_)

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

    def look_up(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int) -> Outcomes:
        """Finds each outcome's branch in the speculation cache. A miss gets a new, empty branch."""
        trees = self.trees
        self.builder.start_round(params, other_rows)
        seq_indices = np.array([self._seq_indices[request.sequence] for request in requests], np.int64)
        each = zip(seq_indices.tolist(), requests, strict=True)
        paths = [self._place_accepted(seq_index, request.verified[:-1]) for seq_index, request in each]
        # These have an entry for each sequence, which stays -1 for one that was not asked about.
        last_accepted, bonus, depth, token_budget = np.full((4, len(trees.sequences)), -1)
        last_accepted[seq_indices] = [path[-1] for path in paths]
        bonus[seq_indices] = [request.verified[-1] for request in requests]
        depth[seq_indices] = [request.depth for request in requests]
        token_budget[seq_indices] = [request.token_budget for request in requests]

        starts = self.cache.look_up(last_accepted, bonus)
        is_hit = starts[seq_indices] >= 0
        missed = seq_indices[~is_hit]
        if len(missed):
            starts[missed] = trees.start_branches(last_accepted[missed], bonus[missed], np.zeros(len(missed)))
        self.cache.free_other_branches(starts)
        return Outcomes(
            requests, seq_indices, paths, starts[seq_indices], is_hit, self.builder.limits.within(depth, token_budget)
        )

    def answer(self, outcomes: Outcomes, hits: Sequence[bool | None], from_backup: Flags) -> Answer:
        """Makes a proposal of each branch's nodes that are worth verifying. `hits` and `from_backup` only label it."""
        trees, nodes = self.trees, self.trees.nodes
        sent = self.builder.select(outcomes.starts, outcomes.limits).sent
        sent = sent[nodes.seq_index[sent].argsort(kind="stable")]
        seq_indices = nodes.seq_index[sent]
        # The nodes of the sequence s are sent[bounds[s] : bounds[s + 1]].
        bounds = seq_indices.searchsorted(np.arange(len(trees.sequences) + 1))
        # A proposal names a parent by its place among the proposal's own nodes, and the branch's start by -1.
        places = np.full(len(trees), -1)
        places[sent] = np.arange(len(sent)) - bounds[seq_indices]
        tokens = nodes.token[sent].tolist()
        parents = places[nodes.parent[sent]].tolist()
        distributions = trees.candidates.q[nodes.source_row[sent]].tolist()
        offsets = bounds.tolist()
        proposals = []
        for seq_index, hit, is_from_backup in zip(
            outcomes.seq_indices.tolist(), hits, from_backup.tolist(), strict=True
        ):
            own = slice(offsets[seq_index], offsets[seq_index + 1])
            q = distributions[own]
            proposals.append(Proposal(tokens[own], parents[own], q if any(q) else [], hit, is_from_backup))
        return Answer(outcomes, proposals, sent)

    def adopt(self, answer: Answer) -> None:
        """Commits the outcomes, and drops every branch but those that were sent. The reply need not wait for this."""
        trees, outcomes = self.trees, answer.outcomes
        self._calibrate(outcomes)
        self._compare_late_choices(outcomes)
        slots = trees.nodes.slot
        adoptions = []
        each = zip(outcomes.seq_indices.tolist(), outcomes.paths, outcomes.requests, answer.proposals, strict=True)
        for seq_index, path, request, proposal in each:
            sequence = trees.sequences[seq_index]
            sequence.tokens += request.verified
            for token in request.verified:
                sequence.sampler.advance(token)
            sequence.proposal = proposal
            sequence.is_planned = False
            sequence.late_choices = []
            adoptions.append(Adoption(seq_index, slots[path].tolist()))
        trees.adopt(outcomes.starts, answer.nodes)
        for drafter in self._drafters:
            drafter.adopt(trees, adoptions)

    def _start_grammar(self, lark: str | None) -> Prefix | None:
        if lark is None or self._grammars is None:
            return None
        return self._grammars.start(lark, self._grammar_threads.setdefault(lark, GrammarThread()))

    def _review_grammar_threads(self) -> None:
        """Drops the threads of grammars that no sequence has any more. Call it when a sequence has come or gone."""
        in_use = {sequence.sampler.sampling_params.grammar for sequence in self.trees.sequences}
        self._grammar_threads = {lark: thread for lark, thread in self._grammar_threads.items() if lark in in_use}
        for thread in self._grammar_threads.values():
            thread.is_alone = len(in_use) == 1

    def _place_accepted(self, seq_index: int, accepted: list[int]) -> list[int]:
        """Returns the root and the nodes of the accepted tokens, and adds any that the forest lacks."""
        root = int(self.trees.roots[seq_index])
        places = self.trees.sequences[seq_index].proposal.path_of(accepted)
        path = [root, *(root + 1 + place for place in places)]
        # Nodes are lacking just after a restart, when the accepted tokens are from the last speculator's proposal.
        for token in accepted[len(path) - 1 :]:
            path += self.trees.start_branches(np.array(path[-1:]), np.array([token]), np.zeros(1)).tolist()
        return path

    def _calibrate(self, outcomes: Outcomes) -> None:
        """Compares the guess after each node of an accepted path with the token that the target chose there."""
        trees, nodes = self.trees, self.trees.nodes
        visited = np.array([node for path in outcomes.paths for node in path], np.int64)
        tokens = np.array([token for request in outcomes.requests for token in request.verified], np.int64)
        seq_indices = nodes.seq_index[visited]

        has_candidates = nodes.candidate_row[visited] >= 0
        candidate_rows = nodes.candidate_row[visited[has_candidates]]
        self._report.tested += len(candidate_rows)
        self._report.right += int((trees.candidates.tokens[candidate_rows, 0] == tokens[has_candidates]).sum())

        # Planning replaces a fast backup's guess after a node with the primary's. The backup's is still the source of
        # the child that it made, and in a chain that child is the next node of the forest.
        children = np.minimum(visited + 1, len(trees) - 1)
        has_backup_candidates = np.array([sequence.proposal.from_backup for sequence in trees.sequences])[seq_indices]
        has_backup_candidates &= (nodes.parent[children] == visited) & (nodes.level[children] > 0)
        backup_rows = nodes.source_row[children[has_backup_candidates]]

        candidates = taken(trees.candidates, np.concatenate([candidate_rows, backup_rows]))
        places = np.concatenate([np.flatnonzero(has_candidates), np.flatnonzero(has_backup_candidates)])
        from_backup = np.arange(len(places)) >= len(candidate_rows)
        self.builder.calibration.learn(
            candidates, self.builder.sampled[seq_indices[places]], from_backup, tokens[places]
        )

    def _compare_late_choices(self, outcomes: Outcomes) -> None:
        """Measures how much accuracy a head loses by drafting ahead.

        It has chosen twice at each position: before the target's hidden states came, and again afterwards.
        """
        trees = self.trees
        for seq_index, path, request in zip(
            outcomes.seq_indices.tolist(), outcomes.paths, outcomes.requests, strict=True
        ):
            sequence = trees.sequences[seq_index]
            if not sequence.late_choices or sequence.proposal.from_backup:
                continue
            for node, token in zip(path, request.verified, strict=True):
                place = node - path[0]
                row = trees.nodes.candidate_row[node]
                if row >= 0 and sequence.late_choices[place] >= 0:
                    self._report.right_when_late += sequence.late_choices[place] == token
                    self._report.right_when_redone += int(trees.candidates.tokens[row, 0] == token)
