"""Hit rates and tokens a round on real models, for each coupling, planner and budget.

With the draft as backup, a planner changes neither text nor proposals. So a run notes each round's
speculation and outcome, and every planner and budget is then replayed on those, learning as it goes.
Saguaro sampling is the exception, since it reshapes q by the planner's fan-out: it is run for one planner.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.paced import DRAFT_STEP_S, VERIFY_S
from benchmarks.recording import Pair, Text
from saguaro.drafters.model import ModelDrafter
from saguaro.launch.drafting import MIN_CANDIDATES, PLANNERS
from saguaro.sampling.coupling import Coupling, Guess
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.backup import FixedBackup
from saguaro.speculation.budget import Budget
from saguaro.speculation.messages import Ask, Open, Pace, Proposal
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import Outcome, Speculation
from saguaro.theory.speedup import ssd_speedup

LOOKAHEAD, BUDGET = 5, 18
BUDGETS = (6, 12, 18, 24, 36, 48)


class Witness(GeometricPlanner):
    def __init__(self) -> None:
        super().__init__()
        self.rounds: list[tuple[Speculation, Outcome]] = []

    def observe(self, speculation: Speculation, outcome: Outcome) -> None:
        super().observe(speculation, outcome)
        if len(speculation.tokens) == LOOKAHEAD:
            self.rounds.append((speculation, outcome))


class Unhurried(AheadSpeculator):
    """Plans every round, and drafts only the branch that comes true."""

    def __init__(self, pair: Pair, coupling: Coupling) -> None:
        drafter = ModelDrafter(pair.draft, coupling, pair.target.vocab, max(BUDGETS) + 1)
        self.witness = Witness()
        super().__init__(drafter, pair.target.vocab, self.witness, FixedBackup(drafter), Budget(BUDGET, BUDGET))

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        while self.catch_up():
            pass
        self.plan()
        return super().propose(asks, pace)


@dataclass(frozen=True)
class Rounds:
    seen: list[tuple[Speculation, Outcome]]

    def point(self, planner_name: str, budget: int = BUDGET) -> dict[str, Any]:
        planner, hits, listed = PLANNERS[planner_name](), 0, max(MIN_CANDIDATES, budget + 1)
        for full, outcome in self.seen:
            guesses = [Guess(guess.token, guess.candidates[:listed], guess.scores[:listed]) for guess in full.guesses]
            speculation = Speculation(full.tokens, guesses, full.from_backup, full.sampled)
            hits += outcome in planner.plan(speculation, budget)
            planner.observe(speculation, outcome)
        total = sum(outcome.accepted + 1 for _, outcome in self.seen)
        hit_rate, tokens = hits / len(self.seen), total / len(self.seen)
        draft_time = LOOKAHEAD * DRAFT_STEP_S / VERIFY_S
        speed = ssd_speedup(hit_rate, tokens, tokens, draft_time, draft_time) / VERIFY_S
        figures = {"hit_rate": hit_rate, "tokens_per_round": tokens, "predicted": speed, "tokens": total}
        return {"planner": planner_name, "budget": budget, **figures}


def draft_along(pair: Pair, texts: list[Text]) -> Rounds:
    """Under shared noise the target accepts just what agrees with its text, so only the draft has to run."""
    speculator = Unhurried(pair, SharedNoise())
    for index, text in enumerate(texts):
        speculator.open(Open(index, text.prompt, [], text.rules, LOOKAHEAD))
    spans = dict.fromkeys(range(len(texts)), (0, 1))  # of the output: what the last round verified
    while spans:
        rooms = {index: min(LOOKAHEAD, len(texts[index].output) - end - 1) for index, (_, end) in spans.items()}
        asks = [Ask(index, texts[index].output[slice(*span)], rooms[index]) for index, span in spans.items()]
        for ask, proposal in zip(asks, speculator.propose(asks, Pace()), strict=True):
            output, start = texts[ask.sequence].output, spans.pop(ask.sequence)[1]
            if start == len(output):
                speculator.close(ask.sequence)
                continue
            agreed = [token == output[start + k] for k, token in enumerate(proposal.tokens)]
            spans[ask.sequence] = (start, start + [*agreed, False].index(False) + 1)
    return Rounds(speculator.witness.rounds)
