"""How far to draft. A token is worth drafting while its chance of being kept exceeds its price.

A price is a time, in the tokens that the engine would otherwise make in it. Every decision about a
position is taken before its token is drawn, unless the token carries no q: dropping that biases nothing.
"""

from collections import defaultdict

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.sampling.coupling import Guess
from saguaro.speculation.calibration import Acceptance
from saguaro.speculation.messages import Pace
from saguaro.theory.estimates import RunningMean


class Lookahead:
    def __init__(self) -> None:
        self.pace = Pace()
        self._adaptive: set[Context] = set()
        self._models: defaultdict[tuple[Drafter, bool], Acceptance] = defaultdict(Acceptance)
        self._usual: defaultdict[Drafter, RunningMean] = defaultdict(lambda: RunningMean(0.7))
        self._step_s: defaultdict[Drafter, RunningMean] = defaultdict(lambda: RunningMean(0.0, 0, memory=16))
        self._out: dict[Context, tuple[Drafter, list[Guess], int]] = {}  # and how many were sent

    def open(self, context: Context) -> None:
        """Sequences that are not opened here draft as far as their room."""
        self._adaptive.add(context)

    def close(self, context: Context) -> None:
        self._adaptive.discard(context)
        self._out.pop(context, None)

    def goes_on(self, drafter: Drafter, branch: Branch, waiting: int) -> bool:
        """`waiting` sequences share the cost of a step. It is 0 while drafting ahead, which is free."""
        if branch.context not in self._adaptive or not branch.guesses:
            return True
        step = self.pace.tokens_per_s * self._step_s[drafter].value / waiting if waiting else 0.0
        return branch.chances[-1] * self._usual[drafter].value > self._row_price(len(branch.guesses)) + step

    def rate(self, drafter: Drafter, branch: Branch) -> None:
        """Notes the chance that the branch is accepted up to the token just drafted."""
        if branch.context in self._adaptive:
            guess = branch.guesses[-1]
            before = branch.chances[-1] if branch.chances else 1.0
            branch.chances.append(before * self._model(drafter, branch.context).chance(guess, guess.token))

    def length(self, drafter: Drafter, branch: Branch, room: int) -> int:
        """How many of a finished branch's tokens to send."""
        count = min(room, len(branch.guesses))
        if branch.context in self._adaptive:
            while count and not branch.guesses[count - 1].q and branch.chances[count - 1] < self._row_price(count - 1):
                count -= 1
            self._out[branch.context] = (drafter, branch.guesses, count)
        return count

    def observe_step(self, drafter: Drafter, seconds: float) -> None:
        self._step_s[drafter].add(seconds)

    def observe_outcome(self, context: Context, verified: list[int]) -> None:
        if context not in self._out:
            return
        drafter, guesses, sent = self._out.pop(context)
        for index, (guess, token) in enumerate(zip(guesses, verified, strict=False)):
            # The bonus token shows how the first unsent token would have fared, if it was certain.
            if index < sent or not guess.q:
                self._model(drafter, context).observe(guess, guess.token, guess.token == token)
                self._usual[drafter].add(guess.token == token)

    def _row_price(self, index: int) -> float:
        prices = self.pace.row_prices
        return prices[min(index, len(prices) - 1)] if prices else 0.0

    def _model(self, drafter: Drafter, context: Context) -> Acceptance:
        return self._models[drafter, context.state.rules.temperature > 0]
