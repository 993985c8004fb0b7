"""The places at which the rows of a pass choose a token, and the adjustments that their logits get there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from saguaro.arrays import Ints
from saguaro.kv.trees import lineage
from saguaro.ops.backend import NO_FILTER, Backend, Biases, Draws, Filter, Logits, Paths, Penalties
from saguaro.ops.noise import derive_each
from saguaro.sampling.state import Sampler, Stream


@dataclass(frozen=True)
class Sites:
    """Each row follows a node of a tree, whose root is its sequence's last verified token."""

    samplers: Sequence[Sampler]
    owners: Ints  # [rows]: each row's sampler
    depths: Ints  # [rows]: the tokens between the verified ones and the row
    nodes: Ints  # [rows]: where its node is in the next two
    parents: Ints
    tokens: Ints

    @cached_property
    def paths(self) -> Paths:
        """[rows, depth]: each row's unverified tokens, last first, padded with -1."""
        width = int(self.depths.max())
        tokens = self.tokens[lineage(self.parents, self.nodes, width)]
        return np.ascontiguousarray(np.where(np.arange(width) < self.depths[:, None], tokens, -1))

    def path(self, row: int) -> list[int]:
        tokens: list[int] = self.paths[row, : self.depths[row]].tolist()
        return tokens[::-1]

    def position(self, row: int) -> int:
        return self.samplers[int(self.owners[row])].position + int(self.depths[row])

    def key(self, row: int, stream: Stream) -> int:
        return self.samplers[int(self.owners[row])].rules.key_at(self.position(row), stream)


def prepare(backend: Backend, logits: Logits, sites: Sites) -> Draws:
    """Applies bias, then penalties, then bans, in place. Returns the draws that sample each row as the target does."""
    rules = [sampler.rules for sampler in sites.samplers]
    _bias(backend, logits, sites.owners, [one.logit_bias for one in rules])
    if any(sampler.history is not None for sampler in sites.samplers):
        backend.penalize(logits, _penalties(sites))
    if any(sampler.parsed is not None for sampler in sites.samplers):
        _follow_grammars(backend, logits, sites)
    # Under min_tokens, this many more tokens must come before an end.
    lacking = [sampler.rules.first_end - sampler.position for sampler in sites.samplers]
    if max(lacking) > 0:
        early = np.where(sites.depths < np.array(lacking)[sites.owners], sites.owners, -1)
        _bias(backend, logits, early, [dict.fromkeys(one.end_ids, -math.inf) for one in rules])
    return _draws(backend, logits, sites)


def _bias(backend: Backend, logits: Logits, owners: Ints, by_owner: Sequence[Mapping[int, float]]) -> None:
    if not any(by_owner):
        return
    shape = (len(by_owner), max(map(len, by_owner)))
    tokens, amounts = np.full(shape, -1), np.zeros(shape, np.float32)
    for owner, own in enumerate(by_owner):
        tokens[owner, : len(own)], amounts[owner, : len(own)] = list(own), list(own.values())
    tokens[tokens >= logits.shape[1]] = -1  # a draft may lack the target's padding tokens
    backend.bias(logits, Biases(owners, tokens, amounts))


def _follow_grammars(backend: Backend, logits: Logits, sites: Sites) -> None:
    masks = {}
    for row, owner in enumerate(sites.owners.tolist()):
        sampler = sites.samplers[owner]
        if sampler.parsed is not None:
            masks[row] = sampler.parsed.along(sites.path(row)).allowed(logits.shape[1], sampler.rules.end_ids)
    if masks:
        backend.keep(logits, np.array(list(masks)), np.stack(list(masks.values())))


def _penalties(sites: Sites) -> Penalties:
    histories = [sampler.history for sampler in sites.samplers]
    shape = (len(histories), max(len(history.tokens) for history in histories if history is not None))
    tokens, counts = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    for owner, history in enumerate(histories):
        if history is not None:
            tokens[owner, : len(history.tokens)] = history.tokens
            counts[owner, : len(history.counts)] = history.counts
    rules = [sampler.rules for sampler in sites.samplers]
    amounts = [(one.repetition_penalty, one.frequency_penalty, one.presence_penalty) for one in rules]
    return Penalties(sites.owners, sites.paths, tokens, counts, np.array(amounts, np.float32))


def _draws(backend: Backend, logits: Logits, sites: Sites) -> Draws:
    rules, owners = [sampler.rules for sampler in sites.samplers], sites.owners
    if not any(one.temperature for one in rules):
        return Draws.greedy(len(owners))
    floors = np.full(len(owners), -np.inf)
    if any(one.filters for one in rules):
        filters = [
            Filter(one.temperature, one.top_k, one.top_p, one.min_p) if one.filters else NO_FILTER for one in rules
        ]
        floors = backend.cutoffs(logits, [filters[owner] for owner in owners.tolist()])
    positions = np.array([sampler.position for sampler in sites.samplers])[owners] + sites.depths
    keys = derive_each(np.array([one.key for one in rules], np.uint64)[owners], len(Stream) * positions + Stream.TARGET)
    return Draws(np.array([one.temperature for one in rules], np.float64)[owners], floors, keys)


def rows_of(logits: Logits, rows: list[int]) -> Logits:
    """The given rows; a view where they are consecutive."""
    start, end = rows[0], rows[0] + len(rows)
    if rows != list(range(start, end)):
        return logits[rows]
    return logits if len(rows) == len(logits) else logits[start:end]
