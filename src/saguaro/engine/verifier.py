"""One target pass over every sequence's rows, then the coupling. Of a sequence it changes only the guide."""

import itertools
from collections.abc import Sequence as Many
from typing import NamedTuple

import numpy as np

from saguaro.drafters.proposal import Proposal
from saguaro.engine.sequence import Sequence
from saguaro.kv.batch import Span
from saguaro.ops.backend import Logits
from saguaro.runtime.runner import Runner
from saguaro.sampling import logprobs
from saguaro.sampling.coupling import Coupling, Drafted
from saguaro.sampling.guide import Guide
from saguaro.sampling.metadata import SamplingMetadata, rows_of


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


class _Judged(NamedTuple):
    work: Work
    root: int  # the row of its last verified token
    verdict: Verdict  # so far


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self.runner = runner
        self.coupling = coupling

    def verify(self, works: list[Work]) -> list[Verdict]:
        backend, spans = self.runner.backend, [_span(work) for work in works]
        logits = self.runner.forward(spans)
        ends = list(itertools.accumulate(span.outputs for span in spans))
        # The coupling overwrites what logprobs are taken from, so they get a copy.
        raw = logits + 0 if any(work.sequence.params.logprobs is not None for work in works) else logits
        roots = [end - work.outputs for work, end in zip(works, ends, strict=True)]
        verdicts = self._judge(works, roots, logits)

        for work, span, root, end, verdict in zip(works, spans, roots, ends, verdicts, strict=True):
            params = work.sequence.params
            if params.logprobs is not None:
                own_rows = [root, *[root + 1 + place for place in verdict.path]][: len(verdict.tokens)]
                verdict.scored.extend(logprobs.score(backend, raw, own_rows, verdict.tokens, params.logprobs))
            if params.prompt_logprobs is not None:
                own_rows = list(range(end - span.outputs, root))
                verdict.prompt_scored.extend(
                    logprobs.score(backend, raw, own_rows, work.scored, params.prompt_logprobs)
                )
        return verdicts

    def _judge(self, works: list[Work], roots: list[int], logits: Logits) -> list[Verdict]:
        """`roots` has the row of each work's last verified token. Those of its nodes follow.

        Without a grammar, all rows are decided at once. With one, a row is decided only once its node has been
        accepted, so that the grammar does no work for a mere guess.
        """
        verdicts = [Verdict([], [], [], []) for _ in works]
        judged = [_Judged(*each) for each in zip(works, roots, verdicts, strict=True) if each[0].outputs]
        free = [one for one in judged if one.work.sequence.guide is None]
        chosen = iter(self._decide(free, [range(one.work.outputs) for one in free], logits))
        for work, _, verdict in free:
            tokens = list(itertools.islice(chosen, work.outputs))
            verdict.path.extend(work.proposal.walk(tokens))
            verdict.tokens.extend([tokens[0], *[tokens[place + 1] for place in verdict.path]])

        guided = [(one, guide) for one in judged if (guide := one.work.sequence.guide) is not None]
        while guided:
            guided = self._decide_next(guided, logits)
        return verdicts

    def _decide_next(self, guided: list[tuple[_Judged, Guide]], logits: Logits) -> list[tuple[_Judged, Guide]]:
        """Gives each one more token, and returns those that go on. One whose next mask is late ends its round."""
        judged = [one for one, _ in guided]
        nodes = [one.verdict.path[-1] + 1 if one.verdict.path else 0 for one in judged]
        rows = np.array([one.root + node for one, node in zip(judged, nodes, strict=True)])
        vocab = logits.shape[1]
        masks = [guide.mask.allowed(vocab, one.work.sequence.sampler.ban_on_ends.tokens) for one, guide in guided]
        self.runner.backend.keep(logits, rows, np.stack(masks))

        accepted = []
        for (one, guide), token in zip(guided, self._decide(judged, [[node] for node in nodes], logits), strict=True):
            one.verdict.tokens.append(token)
            if token >= 0 and token not in one.work.sequence.sampler.end_ids:
                guide.advance(token)
                path = one.work.proposal.path_of(one.verdict.tokens)
                if len(path) == len(one.verdict.tokens):
                    accepted.append((one, guide, path[-1]))
        going_on = []
        for one, guide, place in accepted:
            if guide.wait_for_mask():
                one.verdict.path.append(place)
                going_on.append((one, guide))
        return going_on

    def _decide(self, judged: list[_Judged], wanted: Many[Many[int]], logits: Logits) -> list[int]:
        """The target's token after the wanted nodes of each proposal. Node 0 is its root."""
        if not judged:
            return []
        rows: list[int] = []
        places: list[tuple[int, int, int]] = []  # each row's owner, depth and node
        parents: list[int] = []
        tokens: list[int] = []
        drafted: dict[int, Drafted] = {}
        for owner, (one, nodes) in enumerate(zip(judged, wanted, strict=True)):
            proposal, first = one.work.proposal, len(tokens)
            depths = [0, *proposal.depths()]
            parents += [first, *[first + 1 + parent for parent in proposal.parents]]
            tokens += [-1, *proposal.tokens]
            for node in nodes:
                if not self.coupling.allows_trees and node < len(proposal.tokens):
                    drafted[len(rows)] = Drafted(proposal.tokens[node], proposal.q[node] if proposal.q else None)
                rows.append(one.root + node)
                places.append((owner, depths[node], first + node))
        columns = np.array(places, np.int64).T.copy()
        tree = np.array([parents, tokens], np.int64)
        metadata = SamplingMetadata([one.work.sequence.sampler for one in judged], *columns, *tree)
        return self.coupling.decide(self.runner.backend, rows_of(logits, rows), metadata, drafted)


def _span(work: Work) -> Span:
    sequence, table = work.sequence, work.sequence.table
    tokens = sequence.tokens[table.length : work.end] + work.proposal.tokens
    return table.span(tokens, len(work.scored) + work.outputs, work.proposal.parents)
