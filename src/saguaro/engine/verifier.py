"""One target pass over every sequence's rows, then the coupling. It changes no sequence."""

import itertools
from typing import NamedTuple

import numpy as np

from saguaro.drafters.proposal import Proposal
from saguaro.engine.sequence import Sequence
from saguaro.kv.batch import Span
from saguaro.ops.backend import Logits
from saguaro.runtime.runner import Runner
from saguaro.sampling import logprobs
from saguaro.sampling.coupling import Coupling, Drafted
from saguaro.sampling.sites import Sites, rows_of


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
        return sequence.prompt[sequence.table.length + 1 : self.end + 1] if sequence.is_scoring else []


class Verdict(NamedTuple):
    tokens: list[int]  # those accepted, then the bonus token
    path: list[int]  # the places in the proposal of those accepted
    scored: list[logprobs.Scored]
    prompt_scored: list[logprobs.Scored]


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self.runner = runner
        self.coupling = coupling

    def verify(self, works: list[Work]) -> list[Verdict]:
        backend, spans = self.runner.backend, [_span(work) for work in works]
        logits = self.runner.forward(spans)
        ends = list(itertools.accumulate(span.outputs for span in spans))
        rows = [row for work, end in zip(works, ends, strict=True) for row in range(end - work.outputs, end)]
        # The coupling overwrites what logprobs are taken from, so they get a copy.
        raw = logits + 0 if any(work.sequence.params.logprobs is not None for work in works) else logits
        decided = iter(self._decide([work for work in works if work.outputs], rows_of(logits, rows)) if rows else [])

        verdicts = []
        for work, span, end in zip(works, spans, ends, strict=True):
            params, chosen = work.sequence.params, list(itertools.islice(decided, work.outputs))
            path = work.proposal.walk(chosen)
            # The root's row is the first, and each node's follows.
            passed = [0, *[place + 1 for place in path]] if chosen else []
            verdict = Verdict([chosen[row] for row in passed], path, [], [])
            if params.logprobs is not None:
                own_rows = [end - len(chosen) + row for row in passed]
                verdict.scored.extend(logprobs.score(backend, raw, own_rows, verdict.tokens, params.logprobs))
            if params.prompt_logprobs is not None:
                own_rows = list(range(end - span.outputs, end - len(chosen)))
                verdict.prompt_scored.extend(
                    logprobs.score(backend, raw, own_rows, work.scored, params.prompt_logprobs)
                )
            verdicts.append(verdict)
        return verdicts

    def _decide(self, works: list[Work], logits: Logits) -> list[int]:
        owners: list[int] = []
        depths: list[int] = []
        parents: list[int] = []
        tokens: list[int] = []
        drafted: dict[int, Drafted] = {}
        for owner, (_, _, proposal) in enumerate(works):
            root = len(owners)
            owners += [owner] * (len(proposal.tokens) + 1)
            depths += [0, *proposal.depths()]
            parents += [root, *[root + 1 + parent for parent in proposal.parents]]
            tokens += [-1, *proposal.tokens]
            if not self.coupling.allows_trees:
                drafted |= enumerate(map(Drafted, proposal.tokens, proposal.q or itertools.repeat(None)), root)
        columns = np.array([owners, depths, range(len(owners)), parents, tokens], np.int64)
        sites = Sites([work.sequence.sampler for work in works], *columns)
        return self.coupling.decide(self.runner.backend, logits, sites, drafted)


def _span(work: Work) -> Span:
    sequence, table = work.sequence, work.sequence.table
    tokens = sequence.tokens[table.length : work.end] + work.proposal.tokens
    return table.span(tokens, len(work.scored) + work.outputs, work.proposal.parents)
