"""The sequences that a speculator holds, and the steps from an outcome to a proposal."""

import time
from collections.abc import Iterable, Sequence

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.errors import SpeculatorError
from saguaro.sampling.grammar import Grammars
from saguaro.sampling.state import SamplerState
from saguaro.speculation.lookahead import Lookahead
from saguaro.speculation.messages import Ask, DraftStep, Open, Pace, Proposal

# A sequence this far behind reads its backlog within its next draft step. One further behind gets
# empty proposals until it has caught up, so that it delays nobody.
CHUNK = 32


class Workbench:
    def __init__(
        self, primary: Drafter, vocab: int, others: Iterable[Drafter] = (), grammars: Grammars | None = None
    ) -> None:
        self.primary = primary
        self.vocab = vocab
        self._grammars = grammars
        self._drafters = list(dict.fromkeys([primary, *others]))
        self.contexts: dict[int, Context] = {}
        self.lookaheads: dict[Context, int] = {}
        self._lookahead = Lookahead()
        self._steps: list[DraftStep] = []

    def take_steps(self) -> list[DraftStep]:
        steps, self._steps = self._steps, []
        return steps

    def open(self, message: Open) -> Context:
        state = SamplerState.start(message.rules, message.prompt, self._grammars)
        for token in message.output:
            state = state.after(token)
        context = self.contexts[message.sequence] = Context(message.prompt + message.output, state)
        self.lookaheads[context] = message.lookahead
        if message.adaptive:
            self._lookahead.open(context)
        for drafter in self._drafters:
            drafter.open(context)
        return context

    def close(self, sequence: int) -> Context:
        context = self.contexts.pop(sequence)
        del self.lookaheads[context]
        self._lookahead.close(context)
        for drafter in self._drafters:
            drafter.close(context)
        return context

    def is_ready(self, context: Context) -> bool:
        return self.primary.backlog(context) <= CHUNK

    def catch_up(self, tokens: int, leave: int = 0) -> bool:
        """Reads up to `tokens` for sequences more than `leave` behind, oldest first. Says whether it read any."""
        left = tokens
        for context in self.contexts.values():
            backlog = self.primary.backlog(context)
            start = time.perf_counter()
            if left and backlog > leave and self.primary.catch_up(context, min(left, backlog)):
                self._steps.append(DraftStep("prefill", min(left, backlog), start, time.perf_counter()))
                left -= min(left, backlog)
        return left < tokens

    def hear(self, asks: Sequence[Ask], pace: Pace) -> None:
        """Learns from a round's outcomes, before anything is drafted for the next."""
        self._lookahead.pace = pace
        for ask in asks:
            self._lookahead.observe_outcome(self.contexts[ask.sequence], ask.verified)

    def branch_for(self, ask: Ask) -> Branch:
        """The branch of an outcome, with nothing drafted yet."""
        context = self.contexts[ask.sequence]
        accepted = 0
        for sent, kept in zip(context.line[context.verified :], ask.verified, strict=False):
            if sent != kept:
                break
            accepted += 1
        state = context.state.along(ask.verified)[-1]
        return Branch(context, context.verified + accepted, ask.verified[accepted:], state)

    def step(self, drafter: Drafter, branches: Sequence[Branch], kind: str) -> None:
        """Drafts one more token for all the branches, in one batch."""
        start = time.perf_counter()
        for branch, guess in zip(branches, drafter.guess(branches), strict=True):
            if guess is not None and not 0 <= guess.token < self.vocab:
                raise SpeculatorError(f"{type(drafter).__name__} guessed {guess.token}, which is no token id")
            # Dropping a token that was drawn from a q would bias the output.
            if guess is None or (guess.q is None and branch.state.rules_out(guess.token)):
                branch.ended = True
            else:
                branch.append(guess)
                self._lookahead.rate(drafter, branch)
        self._steps.append(DraftStep(kind, len(branches), start, time.perf_counter()))

    def is_unfinished(self, drafter: Drafter, branch: Branch, room: int, waiting: int = 0) -> bool:
        return not branch.ended and len(branch.guesses) < room and self._lookahead.goes_on(drafter, branch, waiting)

    def finish(self, drafter: Drafter, rooms: dict[Branch, int]) -> None:
        """Drafts while the verifier waits, until no branch is worth another step."""
        short = list(rooms)
        while short := [branch for branch in short if self.is_unfinished(drafter, branch, rooms[branch], len(short))]:
            self.step(drafter, short, "draft" if drafter is self.primary else "backup")
            self._lookahead.observe_step(drafter, self._steps[-1].end_s - self._steps[-1].start_s)

    def send(self, drafter: Drafter, branch: Branch, ask: Ask, hit: bool | None = None) -> Proposal:
        """Makes the branch the sequence's line, and returns as much of it as is worth verifying."""
        sent = branch.guesses[: self._lookahead.length(drafter, branch, ask.room)]
        context = branch.context
        context.state = context.state.along(ask.verified)[-1]
        context.line[branch.fork :] = branch.tail
        for each in self._drafters:
            each.adopt(branch)
        return Proposal([guess.token for guess in sent], [guess.q for guess in sent], hit, drafter is not self.primary)
