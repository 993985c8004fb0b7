"""Speculative speculative decoding: Algorithm 1 of the paper, from the speculator's side.

While the target verifies a proposal, `plan` picks its likely outcomes and `work` drafts the next
proposal for each. `propose` then looks the real outcome up, and falls back on the backup. Nothing
here knows of threads or processes: the caller interrupts simply by not calling `work` again.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.errors import SpeculatorError
from saguaro.sampling.coupling import Guess
from saguaro.sampling.grammar import Grammars
from saguaro.speculation.backup import Backup
from saguaro.speculation.budget import Budget
from saguaro.speculation.messages import Ask, DraftStep, Open, Pace, Proposal
from saguaro.speculation.planners.planner import Outcome, Planner, Speculation
from saguaro.speculation.speculator import Status
from saguaro.speculation.workbench import CHUNK, Workbench


@dataclass
class _Round:
    """A sequence's proposal while it is being verified."""

    proposal: Proposal
    guesses: list[Guess]  # the primary's, at as many positions as it has seen
    speculation: Speculation | None = None  # set by planning, which also fills the cache
    cache: dict[Outcome, Branch] = field(default_factory=dict)


class AheadSpeculator:
    def __init__(
        self,
        drafter: Drafter,
        vocab: int,
        planner: Planner,
        backup: Backup,
        budget: Budget,
        interruptible: bool = True,
        grammars: Grammars | None = None,
        prefill_tokens: int = CHUNK,
    ) -> None:
        self.bench = Workbench(drafter, vocab, backup.drafters, grammars)
        self._planner = planner
        self._backup = backup
        self._budget = budget
        self._interruptible = interruptible
        self.prefill_tokens = prefill_tokens  # read between two looks at the channel
        self._rounds: dict[Context, _Round] = {}

    def open(self, message: Open) -> None:
        # The target's first token is the outcome of an empty proposal, and is guessed like any other.
        self._rounds[self.bench.open(message)] = _Round(Proposal(), [])

    def close(self, sequence: int) -> None:
        del self._rounds[self.bench.close(sequence)]

    def take_steps(self) -> list[DraftStep]:
        return self.bench.take_steps()

    def status(self) -> Status:
        return Status("ready", self.bench.primary.held_pages())

    def shutdown(self) -> None:
        pass

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        bench = self.bench
        while not self._interruptible and self._draft_ahead():
            pass
        found = [self._look_up(ask) for ask in asks]
        if asks:
            unfinished = set(self._unfinished())
            self._budget.observe(not unfinished, any(branch in unfinished for branch, _ in found))
        bench.hear(asks, pace)
        backup = self._backup.choose(len(asks), pace.verify_s)
        drafters = [bench.primary if hit else backup for _, hit in found]
        rooms: dict[Drafter, dict[Branch, int]] = {bench.primary: {}, backup: {}}
        for ask, (branch, _), drafter in zip(asks, found, drafters, strict=True):
            if drafter is not bench.primary or bench.is_ready(branch.context):
                rooms[drafter][branch] = ask.room
        from_scratch = any(room and not branch.guesses for branch, room in rooms[bench.primary].items())
        start = time.perf_counter()
        for drafter, its_rooms in rooms.items():
            bench.finish(drafter, its_rooms)
        if from_scratch:
            self._backup.observe_draft(time.perf_counter() - start)

        proposals = []
        for ask, (branch, hit), drafter in zip(asks, found, drafters, strict=True):
            proposals.append(bench.send(drafter, branch, ask, hit))
            self._rounds[branch.context] = _Round(proposals[-1], branch.guesses if drafter is bench.primary else [])
        return proposals

    def plan(self) -> bool:
        """Fills the cache with empty branches, for each proposal that has none. Says whether there were any."""
        rounds = {c: r for c, r in self._rounds.items() if r.speculation is None and self.bench.is_ready(c)}
        # The primary has not yet seen the position after a proposal, nor any of a backup's.
        probes = {
            context: [
                Branch(context, state.position, [], state)
                for state in context.state.along(round.proposal.tokens)[len(round.guesses) :]
            ]
            for context, round in rounds.items()
        }
        if batch := [probe for family in probes.values() for probe in family]:
            self.bench.step(self.bench.primary, batch, "plan")
        for context, round in rounds.items():
            self._fill(context, round, [_scores_of(probe) for probe in probes[context]])
        return bool(rounds)

    def catch_up(self) -> bool:
        """Reads one chunk of a prompt, if any is waiting."""
        return self.bench.catch_up(self.prefill_tokens, leave=CHUNK)

    def work(self) -> bool:
        """Does one step of whatever is most useful, and says whether there was any."""
        return self.plan() or self._draft_ahead() or self.catch_up()

    def _fill(self, context: Context, round: _Round, probed: list[Guess]) -> None:
        sent = round.proposal.tokens
        guesses = (round.guesses + probed)[: len(sent) + 1]
        round.speculation = Speculation(sent, guesses, round.proposal.from_backup, context.state.rules.temperature > 0)
        states, fan_outs = context.state.along(sent), self._fan_outs(context)
        budget = self._budget.outcomes
        for k, bonus in list(self._planner.plan(round.speculation, budget))[:budget]:
            if not (0 <= k <= len(sent) and 0 <= bonus < self.bench.vocab):
                raise SpeculatorError(f"{type(self._planner).__name__} planned the impossible outcome {k, bonus}")
            branch = Branch(context, context.verified + k, [bonus], states[k].after(bonus), fan_outs)
            round.cache[Outcome(k, bonus)] = branch

    def _unfinished(self) -> list[Branch]:
        bench = self.bench
        return [
            branch
            for context, round in self._rounds.items()
            for branch in round.cache.values()
            if bench.is_unfinished(bench.primary, branch, bench.lookaheads[context])
        ]

    def _draft_ahead(self) -> bool:
        unfinished = self._unfinished()
        if unfinished:
            self.bench.step(self.bench.primary, unfinished, "ahead")
        return bool(unfinished)

    def _look_up(self, ask: Ask) -> tuple[Branch, bool | None]:
        """The outcome's branch, and whether the cache had it."""
        round = self._rounds[self.bench.contexts[ask.sequence]]
        outcome = Outcome(len(ask.verified) - 1, ask.verified[-1])
        hit = None
        if round.speculation is not None:
            hit = outcome in round.cache
            self._planner.observe(round.speculation, outcome)
            if round.proposal.tokens or round.proposal.from_backup:
                self._backup.observe_round(round.proposal.from_backup, len(ask.verified), hit)
        if hit:
            return round.cache[outcome], True
        branch = self.bench.branch_for(ask)
        branch.fan_outs = self._fan_outs(branch.context)
        return branch, hit

    def _fan_outs(self, context: Context) -> Sequence[int]:
        return self._planner.fan_outs(self.bench.lookaheads[context], self._budget.outcomes)


def _scores_of(probe: Branch) -> Guess:
    """Without the token, whose randomness a later proposal may use: a plan must not depend on that."""
    return Guess(-1, probe.guesses[0].candidates, probe.guesses[0].scores) if probe.guesses else Guess(-1)
