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

from saguaro.engine import extras
from saguaro.engine.sequence import Sequence
from saguaro.grammars.guide import Guide
from saguaro.kv.batch import Span
from saguaro.ops.backend import Logits
from saguaro.runtime.runner import Runner
from saguaro.sampling import logprobs
from saguaro.sampling.coupling import Coupling, Drafted
from saguaro.sampling.metadata import SamplingMetadata, rows_of
from saguaro.speculation.proposal import Proposal


class ScheduledSequence(NamedTuple):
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


class VerifyResult(NamedTuple):
    """One sequence's outcome, and the logprobs that it asked for."""

    tokens: list[int]  # those accepted, then the bonus token
    path: list[int]  # the indices in the proposal of those accepted
    scored: list[logprobs.Scored]  # for each of the tokens
    prompt_scored: list[logprobs.Scored]


class _Judged(NamedTuple):
    """A sequence whose result is being filled in. Its node 0 is the root, and node n + 1 the proposal's token n."""

    scheduled: ScheduledSequence
    root: int  # the row of the logits that belongs to its node 0
    result: VerifyResult

    @property
    def last_node(self) -> int:
        """Where the path that has been accepted so far ends."""
        return self.result.path[-1] + 1 if self.result.path else 0


class Verifier:
    def __init__(self, runner: Runner, coupling: Coupling) -> None:
        self.runner = runner
        self.coupling = coupling

    def verify(self, batch: list[ScheduledSequence]) -> list[VerifyResult]:
        backend = self.runner.backend
        spans = [_span(scheduled) for scheduled in batch]
        logits = extras.forward(self.runner, [scheduled.sequence for scheduled in batch], spans)
        # The coupling overwrites the logits, so logprobs need a copy. Adding 0 makes one on any back end.
        wants_logprobs = any(scheduled.sequence.params.logprobs is not None for scheduled in batch)
        raw = logits + 0 if wants_logprobs else logits
        ends = list(itertools.accumulate(span.outputs for span in spans))
        roots = [end - scheduled.outputs for scheduled, end in zip(batch, ends, strict=True)]
        results = self._judge(batch, roots, logits)

        for scheduled, span, root, end, result in zip(batch, spans, roots, ends, results, strict=True):
            params = scheduled.sequence.params
            if params.logprobs is not None:
                own_rows = [root, *[root + 1 + index for index in result.path]][: len(result.tokens)]
                result.scored.extend(logprobs.score(backend, raw, own_rows, result.tokens, params.logprobs))
            if params.prompt_logprobs is not None:
                own_rows = list(range(end - span.outputs, root))
                result.prompt_scored.extend(
                    logprobs.score(backend, raw, own_rows, scheduled.scored, params.prompt_logprobs)
                )
        return results

    def _judge(self, batch: list[ScheduledSequence], roots: list[int], logits: Logits) -> list[VerifyResult]:
        """`roots` has the row of each sequence's last verified token. Those of its nodes follow.

        Without a grammar, all rows are decided at once. With one, a row is decided only once its node has been
        accepted, so that the grammar does no work for a token that is rejected.
        """
        results = [VerifyResult([], [], [], []) for _ in batch]
        each = zip(batch, roots, results, strict=True)
        judged = [_Judged(scheduled, root, result) for scheduled, root, result in each if scheduled.outputs]

        unguided = [one for one in judged if one.scheduled.sequence.guide is None]
        chosen = iter(self._decide(unguided, [range(one.scheduled.outputs) for one in unguided], logits))
        for scheduled, _, result in unguided:
            by_node = list(itertools.islice(chosen, scheduled.outputs))  # the target's token after each node
            result.path.extend(scheduled.proposal.accepted_path(by_node))
            result.tokens.append(by_node[0])
            result.tokens.extend([by_node[index + 1] for index in result.path])

        guided = [(one, one.scheduled.sequence.guide) for one in judged if one.scheduled.sequence.guide is not None]
        while guided:
            guided = self._decide_next(guided, logits)
        return results

    def _decide_next(self, guided: list[tuple[_Judged, Guide]], logits: Logits) -> list[tuple[_Judged, Guide]]:
        """Gives each sequence that has a grammar one more token, and returns those whose path goes on."""
        judged = [one for one, _ in guided]
        rows = np.array([one.root + one.last_node for one in judged])
        vocab = logits.shape[1]
        masks = [guide.mask.allowed(vocab, one.scheduled.sequence.sampler.ban_on_ends.tokens) for one, guide in guided]
        self.runner.backend.keep(logits, rows, np.stack(masks))
        tokens = self._decide(judged, [[one.last_node] for one in judged], logits)

        accepted = []
        for (one, guide), token in zip(guided, tokens, strict=True):
            one.result.tokens.append(token)
            if token >= 0 and token not in one.scheduled.sequence.sampler.end_ids:
                guide.advance(token)
                path = one.scheduled.proposal.path_of(one.result.tokens)
                if len(path) == len(one.result.tokens):
                    accepted.append((one, guide, path[-1]))
        # All the next masks are under way before any is waited for. Where one is late, the token just chosen
        # becomes the bonus token, although the proposal had it.
        going_on = []
        for one, guide, index in accepted:
            if guide.wait_for_mask():
                one.result.path.append(index)
                going_on.append((one, guide))
        return going_on

    def _decide(self, judged: list[_Judged], wanted: Many[Many[int]], logits: Logits) -> list[int]:
        """The target's token after the wanted nodes of each proposal, all in one list."""
        if not judged:
            return []
        rows: list[int] = []
        indices: list[tuple[int, int, int]] = []  # each row's sequence, its depth, and its node in the next two
        parents: list[int] = []  # of all the proposals' trees, end to end
        tokens: list[int] = []
        drafted: dict[int, Drafted] = {}  # by row: the token that a chain proposes next, for rejection sampling
        for seq_index, (one, nodes) in enumerate(zip(judged, wanted, strict=True)):
            proposal = one.scheduled.proposal
            first = len(tokens)
            depths = [0, *proposal.depths()]
            parents += [first, *[first + 1 + parent for parent in proposal.parents]]
            tokens += [-1, *proposal.tokens]
            for node in nodes:
                if not self.coupling.allows_trees and node < len(proposal.tokens):
                    drafted[len(rows)] = Drafted(proposal.tokens[node], proposal.q[node] if proposal.q else None)
                rows.append(one.root + node)
                indices.append((seq_index, depths[node], first + node))
        row_seq_indices, row_depths, row_nodes = np.array(indices, np.int64).T.copy()
        metadata = SamplingMetadata(
            samplers=[one.scheduled.sequence.sampler for one in judged],
            seq_indices=row_seq_indices,
            depths=row_depths,
            nodes=row_nodes,
            parents=np.array(parents, np.int64),
            tokens=np.array(tokens, np.int64),
        )
        return self.coupling.decide(self.runner.backend, rows_of(logits, rows), metadata, drafted)


def _span(scheduled: ScheduledSequence) -> Span:
    sequence, table = scheduled.sequence, scheduled.sequence.table
    tokens = sequence.tokens[table.length : scheduled.end] + scheduled.proposal.tokens
    return table.span(tokens, len(scheduled.scored) + scheduled.outputs, scheduled.proposal.parents)
