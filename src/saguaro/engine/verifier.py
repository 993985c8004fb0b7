"""One target pass over every sequence's rows, then the coupling. It changes no sequence."""

import itertools
from typing import NamedTuple

from saguaro.engine.sequence import Sequence
from saguaro.kv.batch import Span
from saguaro.ops.backend import Logits
from saguaro.runtime.runner import Runner
from saguaro.sampling import logprobs
from saguaro.sampling.coupling import Coupling, Drafted
from saguaro.sampling.state import SamplerState, rows_of
from saguaro.speculation.messages import Proposal


class Work(NamedTuple):
    sequence: Sequence
    end: int  # its verified tokens up to here run in this pass
    proposal: Proposal

    @property
    def outputs(self) -> int:
        """Rows that choose a token. A chunk from the middle of a prompt has none."""
        return len(self.proposal.tokens) + 1 if self.end == len(self.sequence.tokens) else 0

    @property
    def scored(self) -> list[int]:
        """The prompt's tokens that want logprobs. Their rows come before those that choose."""
        sequence = self.sequence
        return sequence.prompt[sequence.computed + 1 : self.end + 1] if sequence.is_scoring else []


class Verdict(NamedTuple):
    tokens: list[int]  # those accepted, then the bonus token
    scored: list[logprobs.Scored]
    prompt_scored: list[logprobs.Scored]


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self._runner = runner
        self.coupling = coupling

    def verify(self, works: list[Work]) -> list[Verdict]:
        backend, spans = self._runner.backend, [_span(work) for work in works]
        logits = self._runner.forward(spans)
        ends = list(itertools.accumulate(span.outputs for span in spans))
        rows = [row for work, end in zip(works, ends, strict=True) for row in range(end - work.outputs, end)]
        # The coupling overwrites what logprobs are taken from, so they get a copy.
        raw = logits + 0 if any(work.sequence.params.logprobs is not None for work in works) else logits
        chosen = iter(self._decide(works, rows_of(logits, rows)) if rows else [])

        verdicts = []
        for work, span, end in zip(works, spans, ends, strict=True):
            params, tokens = (
                work.sequence.params,
                _accepted_run(work.proposal.tokens, list(itertools.islice(chosen, work.outputs))),
            )
            scored = logprobs.score(backend, raw, end - work.outputs, tokens, params.logprobs)
            prompt_scored = logprobs.score(backend, raw, end - span.outputs, work.scored, params.prompt_logprobs)
            verdicts.append(Verdict(tokens, scored, prompt_scored))
        return verdicts

    def _decide(self, works: list[Work], logits: Logits) -> list[int]:
        states: list[SamplerState] = []
        drafted: list[Drafted | None] = []
        for work in works:
            if work.outputs:
                states += work.sequence.state.along(work.proposal.tokens)
                drafted += [*map(Drafted, work.proposal.tokens, work.proposal.q), None]
        return self.coupling.decide(self._runner.backend, logits, states, drafted)


def _span(work: Work) -> Span:
    sequence = work.sequence
    tokens = sequence.tokens[sequence.computed : work.end] + work.proposal.tokens
    return Span(tokens, sequence.computed, sequence.table.pages, len(work.scored) + work.outputs)


def _accepted_run(proposed: list[int], chosen: list[int]) -> list[int]:
    """The target's tokens up to and including the first that was not proposed."""
    accepted = 0
    while accepted < len(proposed) and chosen[accepted] == proposed[accepted]:
        accepted += 1
    return chosen[: accepted + 1]
