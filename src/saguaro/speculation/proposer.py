"""The way from an outcome to the next proposal, which drafting in turns and drafting ahead share.

`locate` finds each outcome in the forest, the grower finishes its branch, `send` cuts a proposal from
that, and `adopt` makes it the sequence's whole tree.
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
from saguaro.speculation.growth import Grower, Limits
from saguaro.speculation.messages import Ask, DraftParams, DraftStep, Open, Report, States
from saguaro.theory.trees import Shape

# A sequence this far behind reads its backlog within its next draft step. One further behind gets
# empty proposals until it has caught up, so that it delays nobody.
CHUNK = 32
# A head hears of a prompt only once the target has read it, and then reads it many times faster.
HEAD_CHUNK = 256


class Outcomes(NamedTuple):
    """A round's asks, as places in the forest."""

    asks: Sequence[Ask]
    owners: Ints
    paths: list[list[int]]  # the old root and the accepted nodes
    starts: Ints  # the bonus token's node, at which the next proposal's branch starts
    is_cached: Flags
    limits: Limits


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
        """Without `trees`, a proposal whose shape is free is a chain."""
        self.grows_trees = trees and primary.has_rivals
        self.primary = primary
        self.forest = Forest(candidates)
        self.grower = make_grower(self.forest, CpuBackend())
        self._drafters = [primary, *others]
        self._grammars = grammars
        self._lanes: dict[str, Lane] = {}  # by grammar, so that the samples of a request share one
        self._numbers: dict[int, int] = {}  # the engine's number of each sequence, to its place in the forest
        self._report = Report()

    def open(self, message: Open) -> None:
        sampler = Sampler(message.rules, message.prompt, self._start_grammar(message.rules.grammar))
        for token in message.output:
            sampler.advance(token)
        shape = message.shape
        if not (self.grows_trees or shape.fixed_size):
            shape = Shape.chain(shape.depth, fixed=False)
        sequence = DraftSequence(message.prompt + message.output, sampler, shape)
        self._numbers[message.sequence] = len(self._numbers)
        self.forest.open(sequence)
        self._review_lanes()
        self.grower.read_shapes()
        for drafter in self._drafters:
            drafter.open(sequence)

    def close(self, number: int) -> None:
        sequence = self.forest.sequences[self._numbers.pop(number)]
        self._numbers = {other: owner for owner, other in enumerate(self._numbers)}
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
        received = {number: states_of(self.forest.sequences[owner]) for number, owner in self._numbers.items()}
        return {number: states.end for number, states in received.items() if states.wants_more}

    def give_states(self, given: Iterable[States]) -> None:
        for message in given:
            states = states_of(self.forest.sequences[self._numbers[message.sequence]])
            states.extend(message.start, message.data)
            states.pages = message.pages

    def is_ready(self) -> Flags:
        """By sequence: whether the primary has read enough of it to draft."""
        primary, most = self.primary, HEAD_CHUNK if self.primary.taps else CHUNK
        return np.array(
            [primary.has_states(one) and primary.backlog(one) <= most for one in self.forest.sequences], np.bool_
        )

    def catch_up(self, tokens: int, leave: int = 0) -> bool:
        """Reads up to `tokens` for sequences more than `leave` behind, nearest first. Says whether it read any."""
        left = tokens
        for sequence in sorted(self.forest.sequences, key=self.primary.backlog):
            backlog = self.primary.backlog(sequence)
            start_s = time.perf_counter()
            if left and backlog > leave and self.primary.catch_up(sequence, min(left, backlog)):
                self.grower.steps.append(DraftStep("prefill", min(left, backlog), start_s, time.perf_counter()))
                left -= min(left, backlog)
        return left < tokens

    def locate(self, asks: Sequence[Ask], params: DraftParams, other_rows: int) -> Outcomes:
        """Looks each outcome up in the speculation cache. One that is not there starts a new branch."""
        forest = self.forest
        self.grower.start_round(params, other_rows)
        owners = np.array([self._numbers[ask.sequence] for ask in asks], np.int64)
        paths = [self._walk(owner, ask.verified[:-1]) for owner, ask in zip(owners.tolist(), asks, strict=True)]
        # By sequence. One that was not asked about has no outcome and no room.
        ends, bonus, depth, room = np.full((4, len(forest.sequences)), -1)
        ends[owners], bonus[owners] = [path[-1] for path in paths], [ask.verified[-1] for ask in asks]
        depth[owners], room[owners] = [ask.depth for ask in asks], [ask.room for ask in asks]

        nodes = forest.nodes
        cached = np.flatnonzero((nodes.weight > 0) & (nodes.level == 0))
        whose = nodes.owner[cached]
        hits = cached[(nodes.parent[cached] == ends[whose]) & (nodes.token[cached] == bonus[whose])]
        starts = np.full(len(forest.sequences), -1)
        starts[nodes.owner[hits]] = hits
        is_cached = starts[owners] >= 0
        if len(hits) < len(asks):
            missed = owners[~is_cached]
            starts[missed] = forest.start_branches(ends[missed], bonus[missed], np.zeros(len(missed)))
        # The other branches are over, and finishing these may need their slots.
        nodes = forest.nodes
        nodes.slot[(nodes.weight > 0) & (ends[nodes.owner] >= 0) & (nodes.branch != starts[nodes.owner])] = -1

        limits = self.grower.limits
        room = np.minimum(room, limits.nodes)
        limits = limits._replace(depth=np.minimum(np.minimum(depth, limits.depth), room), nodes=room)
        return Outcomes(asks, owners, paths, starts[owners], is_cached, limits)

    def send(self, outcomes: Outcomes, hits: Sequence[bool | None], from_backup: Flags) -> tuple[list[Proposal], Ints]:
        """The proposals, and their nodes."""
        forest, nodes = self.forest, self.forest.nodes
        sent = self.grower.select(outcomes.starts, outcomes.limits).sent
        sent = sent[nodes.owner[sent].argsort(kind="stable")]
        owners = nodes.owner[sent]
        bounds = owners.searchsorted(np.arange(len(forest.sequences) + 1))
        places = np.full(len(forest), -1)  # within its proposal
        places[sent] = np.arange(len(sent)) - bounds[owners]
        tokens, parents = nodes.token[sent].tolist(), places[nodes.parent[sent]].tolist()
        distributions, starts = forest.guesses.q[nodes.source[sent]].tolist(), bounds.tolist()
        proposals = []
        for owner, hit, is_backups in zip(outcomes.owners.tolist(), hits, from_backup.tolist(), strict=True):
            own = slice(starts[owner], starts[owner + 1])
            q = distributions[own]
            proposals.append(Proposal(tokens[own], parents[own], q if any(q) else [], hit, is_backups))
        return proposals, sent

    def adopt(self, outcomes: Outcomes, proposals: Sequence[Proposal], sent: Ints) -> None:
        """Commits the outcomes. Nothing here is needed for the reply, so it can follow that."""
        forest = self.forest
        self._learn(outcomes)
        self._compare_late_choices(outcomes)
        slots = forest.nodes.slot
        adoptions = []
        each = zip(outcomes.owners.tolist(), outcomes.paths, outcomes.asks, proposals, strict=True)
        for owner, path, ask, proposal in each:
            sequence = forest.sequences[owner]
            sequence.tokens += ask.verified
            for token in ask.verified:
                sequence.sampler.advance(token)
            sequence.proposal, sequence.is_planned, sequence.late_choices = proposal, False, []
            adoptions.append(Adoption(owner, slots[path].tolist()))
        forest.adopt(outcomes.starts, sent)
        for drafter in self._drafters:
            drafter.adopt(forest, adoptions)

    def _start_grammar(self, lark: str | None) -> Prefix | None:
        if lark is None or self._grammars is None:
            return None
        return self._grammars.start(lark, self._lanes.setdefault(lark, Lane()))

    def _review_lanes(self) -> None:
        """To be called when a sequence has come or gone."""
        in_use = {sequence.sampler.rules.grammar for sequence in self.forest.sequences}
        self._lanes = {lark: lane for lark, lane in self._lanes.items() if lark in in_use}
        for lane in self._lanes.values():
            lane.is_alone = len(in_use) == 1

    def _walk(self, owner: int, accepted: list[int]) -> list[int]:
        """The root and the nodes of these tokens."""
        root = int(self.forest.roots[owner])
        path = [root, *(root + 1 + place for place in self.forest.sequences[owner].proposal.path_of(accepted))]
        # A speculator that has just been restarted hears of tokens that its predecessor proposed.
        for token in accepted[len(path) - 1 :]:
            path += self.forest.start_branches(np.array(path[-1:]), np.array([token]), np.zeros(1)).tolist()
        return path

    def _learn(self, outcomes: Outcomes) -> None:
        """Each guess on an accepted path has now been tested."""
        forest, nodes = self.forest, self.forest.nodes
        passed = np.array([node for path in outcomes.paths for node in path], np.int64)
        tokens = np.array([token for ask in outcomes.asks for token in ask.verified], np.int64)
        rows, sampled = nodes.guess[passed], self.grower.sampled[nodes.owner[passed]]
        is_tested = rows >= 0
        self._report.tested += int(is_tested.sum())
        self._report.right += int((forest.guesses.tokens[rows[is_tested], 0] == tokens[is_tested]).sum())
        # A backup's guess is known only as the source of the node that it made, which follows its parent.
        following = np.minimum(passed + 1, len(forest) - 1)
        from_backup = np.array([sequence.proposal.from_backup for sequence in forest.sequences])[nodes.owner[passed]]
        from_backup &= (nodes.parent[following] == passed) & (nodes.level[following] > 0)
        every = np.concatenate([np.flatnonzero(is_tested), np.flatnonzero(from_backup)])
        guesses = taken(forest.guesses, np.concatenate([rows[is_tested], nodes.source[following[from_backup]]]))
        self.grower.calibration.learn(guesses, sampled[every], np.arange(len(every)) >= is_tested.sum(), tokens[every])

    def _compare_late_choices(self, outcomes: Outcomes) -> None:
        """What drafting ahead costs a head. Both of its choices at a position meet the same token of the target's."""
        forest = self.forest
        for owner, path, ask in zip(outcomes.owners.tolist(), outcomes.paths, outcomes.asks, strict=True):
            sequence = forest.sequences[owner]
            if not sequence.late_choices or sequence.proposal.from_backup:
                continue
            for node, token in zip(path, ask.verified, strict=True):
                place, row = node - path[0], forest.nodes.guess[node]
                if row >= 0 and sequence.late_choices[place] >= 0:
                    self._report.right_when_late += sequence.late_choices[place] == token
                    self._report.right_when_redone += int(forest.guesses.tokens[row, 0] == token)
