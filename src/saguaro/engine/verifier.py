"""One target pass over every sequence's rows, then the coupling. It changes no sequence."""

from dataclasses import dataclass, field

from saguaro.engine.sequence import Sequence
from saguaro.kv.batch import Span
from saguaro.runtime.runner import Runner
from saguaro.sampling import logprobs
from saguaro.sampling.coupling import Coupling, Drafted
from saguaro.sampling.state import SamplerState
from saguaro.speculation.messages import Proposal


@dataclass(frozen=True)
class Work:
    sequence: Sequence
    end: int  # its verified tokens up to here run in this pass
    proposal: Proposal

    @property
    def outputs(self) -> int:
        """Rows that choose a token. A chunk from the middle of a prompt has none."""
        return len(self.proposal.tokens) + 1 if self.end == len(self.sequence.tokens) else 0


@dataclass(frozen=True)
class Verdict:
    tokens: list[int] = field(default_factory=list)  # those accepted, then the bonus token
    scored: list[logprobs.Scored] = field(default_factory=list)


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self._runner = runner
        self.coupling = coupling

    def verify(self, works: list[Work]) -> list[Verdict]:
        backend = self._runner.backend
        logits = self._runner.forward([_span(work) for work in works])
        # The coupling overwrites what logprobs are taken from, so they get a copy.
        raw = logits + 0 if any(work.sequence.params.logprobs is not None for work in works) else logits
        states: list[SamplerState] = []
        drafted: list[Drafted | None] = []
        for work in works:
            if work.outputs:
                states += work.sequence.state.along(work.proposal.tokens)
                drafted += [*map(Drafted, work.proposal.tokens, work.proposal.q), None]
        chosen = self.coupling.decide(backend, logits, states, drafted) if states else []

        verdicts, row = [], 0
        for work in works:
            tokens = _accepted_run(work.proposal.tokens, chosen[row : row + work.outputs])
            top, scored = work.sequence.params.logprobs, []
            if top is not None and tokens:
                scored = logprobs.score(backend, raw[row : row + len(tokens)], tokens, top)
            verdicts.append(Verdict(tokens, scored))
            row += work.outputs
        return verdicts


def _span(work: Work) -> Span:
    sequence = work.sequence
    tokens = sequence.tokens[sequence.computed : work.end] + work.proposal.tokens
    return Span(tokens, sequence.computed, sequence.table.pages, work.outputs)


def _accepted_run(proposed: list[int], chosen: list[int]) -> list[int]:
    """The target's tokens up to and including the first that was not proposed."""
    accepted = 0
    while accepted < len(proposed) and chosen[accepted] == proposed[accepted]:
        accepted += 1
    return chosen[: accepted + 1]
