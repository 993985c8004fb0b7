"""A discrete-event simulation of verifier and speculator, which checks the formulas. It uses none of them."""

import heapq
import random
from collections.abc import Callable
from typing import NamedTuple

from saguaro.policy.forecast import Costs, SpeculationConfig


class RoundKind(NamedTuple):
    """A sequence's chain after a hit, or after a miss."""

    length: int
    acceptance: float
    hit_rate: float


class Simulation:
    """Chains under ssd. Sequences never end, and each token is accepted by a coin of its own."""

    def __init__(self, config: SpeculationConfig, costs: Costs, hit: RoundKind, miss: RoundKind, seed: int = 0) -> None:
        self._config, self._costs = config, costs
        self._after_hit, self._after_miss = hit, miss
        self._random = random.Random(seed)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._scheduled = self._rounds = self._tokens = 0
        self._now_s = 0.0
        self._hits = [True] * config.batch
        self._depth = 0  # tokens that the cached branches have
        self._verifying = self._drafting = False

    def tokens_per_second(self, rounds: int) -> float:
        self._send()
        while self._rounds < rounds:
            self._now_s, _, event = heapq.heappop(self._events)
            event()
        return self._tokens / self._now_s

    def _kinds(self) -> list[RoundKind]:
        """Of each sequence's round in progress."""
        return [self._after_hit if hit else self._after_miss for hit in self._hits]

    def _after(self, delay_s: float, event: Callable[[], None]) -> None:
        self._scheduled += 1
        heapq.heappush(self._events, (self._now_s + delay_s, self._scheduled, event))

    def _send(self) -> None:
        """The proposals go out, and both sides start."""
        self._verifying = self._drafting = True
        self._depth = -1  # the first step only scores the last position
        rows = sum(kind.length + 1 for kind in self._kinds())
        self._after(self._costs.verify_s(rows), self._verified)
        self._after(self._costs.draft_s(self._config.batch), self._stepped)

    def _stepped(self) -> None:
        self._depth += 1
        may_go_on = self._verifying or not self._config.interruptible
        self._drafting = may_go_on and self._depth < self._config.lookahead
        if self._drafting:
            self._after(self._costs.draft_s(self._config.batch * self._config.budget), self._stepped)
        elif not self._verifying:
            self._finish()

    def _verified(self) -> None:
        self._verifying = False
        self._rounds += 1
        for index, kind in enumerate(self._kinds()):
            accepted = 0
            while accepted < kind.length and self._random.random() < kind.acceptance:
                accepted += 1
            self._tokens += accepted + 1
            self._hits[index] = self._random.random() < kind.hit_rate
        if not self._drafting:
            self._finish()

    def _finish(self) -> None:
        """The verifier waits while the draft model completes whatever falls to it."""
        after_hit = self._config.lookahead - self._depth
        after_miss = self._config.lookahead if self._config.backup == "draft" else 0
        lacking = [after_hit if hit else after_miss for hit in self._hits]
        steps = [sum(count > step for count in lacking) for step in range(max(lacking))]
        self._after(sum(map(self._costs.draft_s, steps)) + self._costs.overhead_s(len(lacking)), self._send)
