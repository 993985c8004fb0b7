"""Turns the outcome of a verification into the next proposal. SD (inline.py) and SSD (ahead.py) share these steps.

1. `look_up` finds each outcome's branch in the speculation cache, or starts an empty one on a miss.
2. The caller has the grower (growth.py) finish those branches.
3. `answer` cuts a proposal from each branch.
4. `adopt` appends the verified tokens, and makes the proposal its sequence's whole tree.

drafters/forest.py explains nodes, branches and owners.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Flags, Ints, taken
from saguaro.drafters.drafter import Adoption, NodeDrafter
from saguaro.drafters.forest import DraftSequence, Forest, states_of
from saguaro.drafters.proposal import Proposal
from saguaro.ops.backend import Backend
from saguaro.ops.cpu import CpuBackend
from saguaro.sampling.grammar import Grammars
from saguaro.sampling.lane import Lane
from saguaro.sampling.prefix import Prefix
from saguaro.sampling.state import Sampler
from saguaro.speculation.cache import SpeculationCache
from saguaro.speculation.growth import Grower, Limits
from saguaro.speculation.messages import Ask, DraftParams, DraftStep, Open, Report, States
from saguaro.theory.trees import Shape

# A sequence's backlog is the verified tokens that the draft has yet to read. Up to this many are read within its
# next draft step. A sequence with more gets empty proposals until the draft has caught up, so that it delays nobody.
CHUNK = 32
# The same for a head. It can start on a prompt only once the target has read it, but then reads many times faster.
HEAD_CHUNK = 256


class Outcomes(NamedTuple):
    """A round's outcomes, as places in the forest. Each field but `limits` has an entry for each ask."""

    asks: Sequence[Ask]
    owners: Ints  # the sequence's place in the forest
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
        candidates: int,
        others: Iterable[NodeDrafter] = (),
        grammars: Grammars | None = None,
        trees: bool = True,
        make_grower: Callable[[Forest, Backend], Grower] = Grower,
    ) -> None:
        """`candidates` is how many tokens a guess ranks, and `others` are the drafters beside the primary.

        Without `trees`, a proposal whose shape is free is a chain.
        """
        self.grows_trees = trees and primary.has_rivals
        self.primary = primary
        self.forest = Forest(candidates)
        self.cache = SpeculationCache(self.forest)
        self.grower = make_grower(self.forest, CpuBackend())
        self._drafters = [primary, *others]
        self._grammars = grammars
        self._lanes: dict[str, Lane] = {}  # by grammar, so that the samples of a request share one
        self._owners: dict[int, int] = {}  # by the engine's number of a sequence: its place in the forest
        self._report = Report()

    def open(self, message: Open) -> None:
        sampler = Sampler(message.rules, message.prompt, self._start_grammar(message.rules.grammar))
        for token in message.output:
            sampler.advance(token)
        shape = message.shape
        if not (self.grows_trees or shape.fixed_size):
            shape = Shape.chain(shape.depth, fixed=False)
        sequence = DraftSequence(message.prompt + message.output, sampler, shape, message.salt)
        self._owners[message.sequence] = len(self._owners)
        self.forest.open(sequence)
        self._review_lanes()
        self.grower.read_shapes()
        for drafter in self._drafters:
            drafter.open(sequence)

    def close(self, number: int) -> None:
        sequence = self.forest.sequences[self._owners.pop(number)]
        self._owners = {other: owner for owner, other in enumerate(self._owners)}
        self.forest.close(sequence)
        sequence.sampler.close()
        self._review_lanes()
        self.grower.read_shapes()
        for drafter in self._drafters:
            drafter.close(self.forest, sequence)

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        report.steps, self.grower.steps = self.grower.steps, []
        return report

    def wanted_states(self) -> dict[int, int]:
        if not self.primary.taps:
            return {}
        received = {number: states_of(self.forest.sequences[owner]) for number, owner in self._owners.items()}
        return {number: states.end for number, states in received.items() if states.wants_more}

    def give_states(self, given: Iterable[States]) -> None:
        for message in given:
            states = states_of(self.forest.sequences[self._owners[message.sequence]])
            states.extend(message.start, message.data)
            states.pages = message.pages

    def is_ready(self) -> Flags:
        """By sequence: whether the primary has read enough of it to draft."""
        primary = self.primary
        most_backlog = HEAD_CHUNK if primary.taps else CHUNK
        ready = [primary.has_states(one) and primary.backlog(one) <= most_backlog for one in self.forest.sequences]
        return np.array(ready, np.bool_)

    def catch_up(self, tokens: int, leave: int = 0) -> bool:
        """Has the primary read up to `tokens` of the backlogs that are longer than `leave`, the shortest first.

        Says whether it read any.
        """
        left = tokens
        for sequence in sorted(self.forest.sequences, key=self.primary.backlog):
            backlog = self.primary.backlog(sequence)
            if not left or backlog <= leave:
                continue
            count = min(left, backlog)
            start_s = time.perf_counter()
            if self.primary.catch_up(sequence, count):
                self.grower.steps.append(DraftStep("prefill", count, start_s, time.perf_counter()))
                left -= count
        return left < tokens

    def look_up(self, asks: Sequence[Ask], params: DraftParams, other_rows: int) -> Outcomes:
        """Finds each outcome's branch in the speculation cache. A miss gets a new, empty branch."""
        forest = self.forest
        self.grower.start_round(params, other_rows)
        owners = np.array([self._owners[ask.sequence] for ask in asks], np.int64)
        each = zip(owners.tolist(), asks, strict=True)
        paths = [self._place_accepted(owner, ask.verified[:-1]) for owner, ask in each]
        # These have an entry for each sequence, which stays -1 for one that was not asked about.
        last_accepted, bonus, depth, room = np.full((4, len(forest.sequences)), -1)
        last_accepted[owners] = [path[-1] for path in paths]
        bonus[owners] = [ask.verified[-1] for ask in asks]
        depth[owners] = [ask.depth for ask in asks]
        room[owners] = [ask.room for ask in asks]

        starts = self.cache.look_up(last_accepted, bonus)
        is_hit = starts[owners] >= 0
        missed = owners[~is_hit]
        if len(missed):
            starts[missed] = forest.start_branches(last_accepted[missed], bonus[missed], np.zeros(len(missed)))
        self.cache.free_other_branches(starts)
        return Outcomes(asks, owners, paths, starts[owners], is_hit, self.grower.limits.within(depth, room))

    def answer(self, outcomes: Outcomes, hits: Sequence[bool | None], from_backup: Flags) -> Answer:
        """Makes a proposal of each branch's nodes that are worth verifying. `hits` and `from_backup` only label it."""
        forest, nodes = self.forest, self.forest.nodes
        sent = self.grower.select(outcomes.starts, outcomes.limits).sent
        sent = sent[nodes.owner[sent].argsort(kind="stable")]
        owners = nodes.owner[sent]
        # The nodes of the sequence s are sent[bounds[s] : bounds[s + 1]].
        bounds = owners.searchsorted(np.arange(len(forest.sequences) + 1))
        # A proposal names a parent by its place among the proposal's own nodes, and the branch's start by -1.
        places = np.full(len(forest), -1)
        places[sent] = np.arange(len(sent)) - bounds[owners]
        tokens = nodes.token[sent].tolist()
        parents = places[nodes.parent[sent]].tolist()
        distributions = forest.guesses.q[nodes.source[sent]].tolist()
        offsets = bounds.tolist()
        proposals = []
        for owner, hit, is_from_backup in zip(outcomes.owners.tolist(), hits, from_backup.tolist(), strict=True):
            own = slice(offsets[owner], offsets[owner + 1])
            q = distributions[own]
            proposals.append(Proposal(tokens[own], parents[own], q if any(q) else [], hit, is_from_backup))
        return Answer(outcomes, proposals, sent)

    def adopt(self, answer: Answer) -> None:
        """Commits the outcomes, and drops every branch but those that were sent. The reply need not wait for this."""
        forest, outcomes = self.forest, answer.outcomes
        self._calibrate(outcomes)
        self._compare_late_choices(outcomes)
        slots = forest.nodes.slot
        adoptions = []
        each = zip(outcomes.owners.tolist(), outcomes.paths, outcomes.asks, answer.proposals, strict=True)
        for owner, path, ask, proposal in each:
            sequence = forest.sequences[owner]
            sequence.tokens += ask.verified
            for token in ask.verified:
                sequence.sampler.advance(token)
            sequence.proposal = proposal
            sequence.is_planned = False
            sequence.late_choices = []
            adoptions.append(Adoption(owner, slots[path].tolist()))
        forest.adopt(outcomes.starts, answer.nodes)
        for drafter in self._drafters:
            drafter.adopt(forest, adoptions)

    def _start_grammar(self, lark: str | None) -> Prefix | None:
        if lark is None or self._grammars is None:
            return None
        return self._grammars.start(lark, self._lanes.setdefault(lark, Lane()))

    def _review_lanes(self) -> None:
        """Drops the lanes of grammars that no sequence has any more. Call it when a sequence has come or gone."""
        in_use = {sequence.sampler.rules.grammar for sequence in self.forest.sequences}
        self._lanes = {lark: lane for lark, lane in self._lanes.items() if lark in in_use}
        for lane in self._lanes.values():
            lane.is_alone = len(in_use) == 1

    def _place_accepted(self, owner: int, accepted: list[int]) -> list[int]:
        """Returns the root and the nodes of the accepted tokens, and adds any that the forest lacks."""
        root = int(self.forest.roots[owner])
        places = self.forest.sequences[owner].proposal.path_of(accepted)
        path = [root, *(root + 1 + place for place in places)]
        # Nodes are lacking just after a restart, when the accepted tokens are from the last speculator's proposal.
        for token in accepted[len(path) - 1 :]:
            path += self.forest.start_branches(np.array(path[-1:]), np.array([token]), np.zeros(1)).tolist()
        return path

    def _calibrate(self, outcomes: Outcomes) -> None:
        """Compares the guess after each node of an accepted path with the token that the target chose there."""
        forest, nodes = self.forest, self.forest.nodes
        visited = np.array([node for path in outcomes.paths for node in path], np.int64)
        tokens = np.array([token for ask in outcomes.asks for token in ask.verified], np.int64)
        owners = nodes.owner[visited]

        has_guess = nodes.guess[visited] >= 0
        guess_rows = nodes.guess[visited[has_guess]]
        self._report.tested += len(guess_rows)
        self._report.right += int((forest.guesses.tokens[guess_rows, 0] == tokens[has_guess]).sum())

        # Planning replaces a fast backup's guess after a node with the primary's. The backup's is still the source of
        # the child that it made, and in a chain that child is the next node of the forest.
        children = np.minimum(visited + 1, len(forest) - 1)
        has_backup_guess = np.array([sequence.proposal.from_backup for sequence in forest.sequences])[owners]
        has_backup_guess &= (nodes.parent[children] == visited) & (nodes.level[children] > 0)
        backup_rows = nodes.source[children[has_backup_guess]]

        guesses = taken(forest.guesses, np.concatenate([guess_rows, backup_rows]))
        places = np.concatenate([np.flatnonzero(has_guess), np.flatnonzero(has_backup_guess)])
        from_backup = np.arange(len(places)) >= len(guess_rows)
        self.grower.calibration.learn(guesses, self.grower.sampled[owners[places]], from_backup, tokens[places])

    def _compare_late_choices(self, outcomes: Outcomes) -> None:
        """Measures how much accuracy a head loses by drafting ahead.

        It has chosen twice at each position: before the target's hidden states came, and again afterwards.
        """
        forest = self.forest
        for owner, path, ask in zip(outcomes.owners.tolist(), outcomes.paths, outcomes.asks, strict=True):
            sequence = forest.sequences[owner]
            if not sequence.late_choices or sequence.proposal.from_backup:
                continue
            for node, token in zip(path, ask.verified, strict=True):
                place = node - path[0]
                row = forest.nodes.guess[node]
                if row >= 0 and sequence.late_choices[place] >= 0:
                    self._report.right_when_late += sequence.late_choices[place] == token
                    self._report.right_when_redone += int(forest.guesses.tokens[row, 0] == token)
