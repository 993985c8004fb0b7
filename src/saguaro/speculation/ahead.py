"""Speculative speculative decoding: Algorithm 1 of the paper, from the speculator's side.

While the target verifies a proposal, `plan` picks its likely outcomes and `work` drafts the next
proposal for each. `propose` then looks the real outcome up, and falls back on the backup. Nothing
here knows of threads or processes: the caller interrupts simply by not calling `work` again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.sampling.coupling import Guess
from saguaro.speculation.messages import Ask, Open, Proposal
from saguaro.speculation.planners.planner import Outcome, Planner, Speculation
from saguaro.speculation.workbench import CHUNK, Workbench


@dataclass
class _Round:
    """A sequence's proposal while it is being verified."""

    sent: list[int]
    guesses: list[Guess]  # the primary's, at as many positions as it has seen
    from_backup: bool = False
    speculation: Speculation | None = None  # both are set by planning
    cache: dict[Outcome, Branch] | None = None


class AheadSpeculator:
    def __init__(self, drafter: Drafter, planner: Planner, backup: Drafter, budget: int) -> None:
        self.bench = Workbench(drafter, [backup])
        self._planner = planner
        self._backup = backup
        self._budget = budget
        self._rounds: dict[Context, _Round] = {}

    def open(self, message: Open) -> None:
        self.bench.open(message)
        # The target's first token is the outcome of an empty proposal, and is guessed like any other.
        self._rounds[self.bench.contexts[message.sequence]] = _Round([], [])

    def close(self, sequence: int) -> None:
        del self._rounds[self.bench.close(sequence)]

    def shutdown(self) -> None:
        pass

    def propose(self, asks: Sequence[Ask]) -> list[Proposal]:
        bench = self.bench
        found = [self._look_up(ask) for ask in asks]
        drafters = [bench.primary if hit else self._backup for _, hit in found]
        rooms: dict[Drafter, dict[Branch, int]] = {}
        for ask, (branch, _), drafter in zip(asks, found, drafters, strict=True):
            if drafter is not bench.primary or bench.is_ready(branch.context):
                rooms.setdefault(drafter, {})[branch] = ask.room
        for drafter, its_rooms in rooms.items():
            bench.finish(drafter, its_rooms)
        proposals = []
        for ask, (branch, hit), drafter in zip(asks, found, drafters, strict=True):
            proposals.append(bench.send(branch, ask, hit))
            primary = drafter is bench.primary
            self._rounds[branch.context] = _Round(proposals[-1].tokens, branch.guesses * primary, not primary)
        return proposals

    def plan(self) -> bool:
        """Fills the cache with empty branches, for each proposal that has none. Says whether there were any."""
        rounds = {c: r for c, r in self._rounds.items() if r.cache is None and self.bench.is_ready(c)}
        # The primary has not yet seen the position after a proposal, nor any of a backup's.
        probes = {
            context: [
                Branch(context, state.position, [], state)
                for state in context.state.along(round.sent)[len(round.guesses) :]
            ]
            for context, round in rounds.items()
        }
        if batch := [probe for family in probes.values() for probe in family]:
            self.bench.step(self.bench.primary, batch)
        for context, round in rounds.items():
            seen = round.guesses + [probe.guesses[0] if probe.guesses else Guess(-1) for probe in probes[context]]
            sampled = context.state.rules.temperature > 0
            round.speculation = Speculation(round.sent, seen[: len(round.sent) + 1], round.from_backup, sampled)
            outcomes = self._planner.plan(round.speculation, self._budget)
            states = context.state.along(round.sent)
            fan_outs = self._fan_outs(context)
            round.cache = {
                Outcome(k, bonus): Branch(context, context.verified + k, [bonus], states[k].after(bonus), fan_outs)
                for k, bonus in outcomes
            }
        return bool(rounds)

    def catch_up(self) -> bool:
        """Reads one chunk of a prompt, if any is waiting."""
        return self.bench.catch_up(CHUNK, leave=CHUNK)

    def work(self) -> bool:
        """Does one step of whatever is most useful, and says whether there was any."""
        if self.plan():
            return True
        unfinished = [
            branch
            for context, round in self._rounds.items()
            for branch in (round.cache or {}).values()
            if not branch.ended and len(branch.guesses) < self.bench.lookaheads[context]
        ]
        if not unfinished:
            return self.catch_up()
        self.bench.step(self.bench.primary, unfinished)
        return True

    def _look_up(self, ask: Ask) -> tuple[Branch, bool | None]:
        """The outcome's branch, and whether the cache had it."""
        round = self._rounds[self.bench.contexts[ask.sequence]]
        outcome = Outcome(len(ask.verified) - 1, ask.verified[-1])
        hit = None
        if round.cache is not None and round.speculation is not None:
            self._planner.observe(round.speculation, outcome)
            if outcome in round.cache:
                return round.cache[outcome], True
            hit = False
        branch = self.bench.branch_for(ask)
        branch.fan_outs = self._fan_outs(branch.context)
        return branch, hit

    def _fan_outs(self, context: Context) -> Sequence[int]:
        return self._planner.fan_outs(self.bench.lookaheads[context], self._budget)
