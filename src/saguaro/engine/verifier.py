"""Verifies a round's proposals: one target pass, and then the coupling, which gives the target's token in each row.

A decoding sequence has a row for its last verified token, the proposal's *root*, and one for each node of the proposal.
From the root, the accepted path follows the child that equals the target's token. Where there is no such child, the
target's token is the *bonus token*.

The verifier commits nothing. The only part of a sequence that it changes is the guide, which follows a grammar.
"""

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
    """One sequence's part of a pass."""

    sequence: Sequence
    end: int  # its verified tokens up to here run in this pass
    proposal: Proposal

    @property
    def outputs(self) -> int:
        """How many of its rows choose a token. A chunk from the middle of a prompt has none."""
        return len(self.proposal.tokens) + 1 if self.end == len(self.sequence.tokens) else 0

    @property
    def scored(self) -> list[int]:
        """The prompt's tokens that want logprobs. Their rows come before those that choose."""
        sequence = self.sequence
        return sequence.prompt[sequence.table.length + 1 : self.end + 1] if sequence.is_scoring else []


class Verdict(NamedTuple):
    """One sequence's outcome, and the logprobs that it asked for."""

    tokens: list[int]  # those accepted, then the bonus token
    path: list[int]  # the places in the proposal of those accepted
    scored: list[logprobs.Scored]  # for each of the tokens
    prompt_scored: list[logprobs.Scored]


class _Judged(NamedTuple):
    """A work whose verdict is being filled in. Its node 0 is the root, and node n + 1 the proposal's token n."""

    work: Work
    root: int  # the row of the logits that belongs to its node 0
    verdict: Verdict

    @property
    def last_node(self) -> int:
        """Where the path that has been accepted so far ends."""
        return self.verdict.path[-1] + 1 if self.verdict.path else 0


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self.runner = runner
        self.coupling = coupling

    def verify(self, works: list[Work]) -> list[Verdict]:
        backend = self.runner.backend
        spans = [_span(work) for work in works]
        logits = self.runner.forward(spans)
        # The coupling overwrites the logits, so logprobs need a copy. Adding 0 makes one on any back end.
        wants_logprobs = any(work.sequence.params.logprobs is not None for work in works)
        raw = logits + 0 if wants_logprobs else logits
        ends = list(itertools.accumulate(span.outputs for span in spans))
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
        each = zip(works, roots, verdicts, strict=True)
        judged = [_Judged(work, root, verdict) for work, root, verdict in each if work.outputs]

        unguided = [one for one in judged if one.work.sequence.guide is None]
        chosen = iter(self._decide(unguided, [range(one.work.outputs) for one in unguided], logits))
        for work, _, verdict in unguided:
            by_node = list(itertools.islice(chosen, work.outputs))  # the target's token after each node
            verdict.path.extend(work.proposal.accepted_path(by_node))
            verdict.tokens.append(by_node[0])
            verdict.tokens.extend([by_node[place + 1] for place in verdict.path])

        guided = [(one, one.work.sequence.guide) for one in judged if one.work.sequence.guide is not None]
        while guided:
            guided = self._decide_next(guided, logits)
        return verdicts

    def _decide_next(self, guided: list[tuple[_Judged, Guide]], logits: Logits) -> list[tuple[_Judged, Guide]]:
        """Gives each sequence that has a grammar one more token, and returns those whose path goes on."""
        judged = [one for one, _ in guided]
        rows = np.array([one.root + one.last_node for one in judged])
        vocab = logits.shape[1]
        masks = [guide.mask.allowed(vocab, one.work.sequence.sampler.ban_on_ends.tokens) for one, guide in guided]
        self.runner.backend.keep(logits, rows, np.stack(masks))
        tokens = self._decide(judged, [[one.last_node] for one in judged], logits)

        accepted = []
        for (one, guide), token in zip(guided, tokens, strict=True):
            one.verdict.tokens.append(token)
            if token >= 0 and token not in one.work.sequence.sampler.end_ids:
                guide.advance(token)
                path = one.work.proposal.path_of(one.verdict.tokens)
                if len(path) == len(one.verdict.tokens):
                    accepted.append((one, guide, path[-1]))
        # All the next masks are under way before any is waited for. Where one is late, the token just chosen
        # becomes the bonus token, although the proposal had it.
        going_on = []
        for one, guide, place in accepted:
            if guide.wait_for_mask():
                one.verdict.path.append(place)
                going_on.append((one, guide))
        return going_on

    def _decide(self, judged: list[_Judged], wanted: Many[Many[int]], logits: Logits) -> list[int]:
        """The target's token after the wanted nodes of each proposal, all in one list."""
        if not judged:
            return []
        rows: list[int] = []
        places: list[tuple[int, int, int]] = []  # each row's sequence, its depth, and its node in the next two
        parents: list[int] = []  # of all the proposals' trees, end to end
        tokens: list[int] = []
        drafted: dict[int, Drafted] = {}  # by row: the token that a chain proposes next, for rejection sampling
        for owner, (one, nodes) in enumerate(zip(judged, wanted, strict=True)):
            proposal = one.work.proposal
            first = len(tokens)
            depths = [0, *proposal.depths()]
            parents += [first, *[first + 1 + parent for parent in proposal.parents]]
            tokens += [-1, *proposal.tokens]
            for node in nodes:
                if not self.coupling.allows_trees and node < len(proposal.tokens):
                    drafted[len(rows)] = Drafted(proposal.tokens[node], proposal.q[node] if proposal.q else None)
                rows.append(one.root + node)
                places.append((owner, depths[node], first + node))
        row_owners, row_depths, row_nodes = np.array(places, np.int64).T.copy()
        metadata = SamplingMetadata(
            samplers=[one.work.sequence.sampler for one in judged],
            owners=row_owners,
            depths=row_depths,
            nodes=row_nodes,
            parents=np.array(parents, np.int64),
            tokens=np.array(tokens, np.int64),
        )
        return self.coupling.decide(self.runner.backend, rows_of(logits, rows), metadata, drafted)


def _span(work: Work) -> Span:
    sequence, table = work.sequence, work.sequence.table
    tokens = sequence.tokens[table.length : work.end] + work.proposal.tokens
    return table.span(tokens, len(work.scored) + work.outputs, work.proposal.parents)
