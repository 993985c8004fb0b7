"""Says where in its sequence each row of logits lies, and applies that sequence's bias, penalties, bans and filters.

The target and the draft both sample through this, so they choose by the same rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from saguaro.arrays import Ints, lineage
from saguaro.ops.backend import NO_FILTER, Draws, Filter, Logits, Paths, Penalties, SamplingBackend
from saguaro.ops.noise import derive_each
from saguaro.sampling.bias import Ban, add_biases
from saguaro.sampling.state import Sampler, Stream


@dataclass(frozen=True)
class SamplingMetadata:
    """Each row follows a node of a tree, whose root is its sequence's last verified token."""

    samplers: Sequence[Sampler]
    seq_indices: Ints  # [rows]: each row's sampler
    depths: Ints  # [rows]: the tokens between the verified ones and the row
    nodes: Ints  # [rows]: each row's node, as an index into `parents` and `tokens`
    parents: Ints  # [nodes]; a root is its own parent
    tokens: Ints  # [nodes]

    @cached_property
    def paths(self) -> Paths:
        """[rows, depth]: each row's unverified tokens, last first, padded with -1."""
        width = int(self.depths.max())
        tokens = self.tokens[lineage(self.parents, self.nodes, width)]
        return np.ascontiguousarray(np.where(np.arange(width) < self.depths[:, None], tokens, -1))

    def paths_within(self, windows: Ints) -> Paths:
        """The paths, each cut to its last `windows[row]` tokens unless that is -1."""
        if ((windows < 0) | (windows >= self.depths)).all():
            return self.paths
        is_outside = (windows[:, None] >= 0) & (np.arange(self.paths.shape[1]) >= windows[:, None])
        return np.where(is_outside, -1, self.paths)

    def path(self, row: int) -> list[int]:
        tokens: list[int] = self.paths[row, : self.depths[row]].tolist()
        return tokens[::-1]

    def position(self, row: int) -> int:
        return self.samplers[int(self.seq_indices[row])].position + int(self.depths[row])

    def key(self, row: int, stream: Stream) -> int:
        return self.samplers[int(self.seq_indices[row])].sampling_params.key_at(self.position(row), stream)


def process_logits(backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata) -> Draws:
    """Applies bias, then penalties, then bans, in place. Returns the draws that sample each row as the target does."""
    add_biases(backend, logits, metadata.seq_indices, [sampler.bias for sampler in metadata.samplers])
    if any(sampler.history is not None for sampler in metadata.samplers):
        backend.penalize(logits, _penalties(metadata))
    if any(sampler.parsed is not None for sampler in metadata.samplers):
        _follow_grammars(backend, logits, metadata)
    _apply_bans(backend, logits, metadata, [sampler.ban_on_ends for sampler in metadata.samplers])
    _apply_bans(backend, logits, metadata, [sampler.ban_at_start for sampler in metadata.samplers])
    return _draws(backend, logits, metadata)


def _apply_bans(backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata, bans: Sequence[Ban]) -> None:
    """`bans` has one for each sampler."""
    tokens_left = [ban.until - sampler.position for ban, sampler in zip(bans, metadata.samplers, strict=True)]
    if max(tokens_left) > 0:
        is_banned = metadata.depths < np.array(tokens_left)[metadata.seq_indices]
        add_biases(backend, logits, np.where(is_banned, metadata.seq_indices, -1), bans)


def _follow_grammars(backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata) -> None:
    masks = {}
    for row, seq_index in enumerate(metadata.seq_indices.tolist()):
        sampler = metadata.samplers[seq_index]
        if sampler.parsed is not None:
            masks[row] = sampler.parsed.along(metadata.path(row)).allowed(
                logits.shape[1], sampler.sampling_params.end_ids
            )
    if masks:
        backend.keep(logits, np.array(list(masks)), np.stack(list(masks.values())))


def _penalties(metadata: SamplingMetadata) -> Penalties:
    # The rows of a sequence share one history. Under a window, only those of one depth do.
    windows = np.array([sampler.sampling_params.repeat_last_n for sampler in metadata.samplers])[metadata.seq_indices]
    depths = np.where(windows < 0, 0, metadata.depths)
    keys = list(zip(metadata.seq_indices.tolist(), depths.tolist(), strict=True))
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    histories = [metadata.samplers[seq_index].history_at(depth) for seq_index, depth in indices]

    width = max((len(history.tokens) for history in histories if history is not None), default=0)
    tokens = np.full((len(histories), max(1, width)), -1, np.int32)
    counts = np.zeros(tokens.shape, np.float32)
    for index, history in enumerate(histories):
        if history is not None:
            tokens[index, : len(history.tokens)] = history.tokens
            counts[index, : len(history.counts)] = history.counts
    sampling_params = [metadata.samplers[seq_index].sampling_params for seq_index, _ in indices]
    amounts = [(one.repetition_penalty, one.frequency_penalty, one.presence_penalty) for one in sampling_params]
    rows = np.array([indices[key] for key in keys], np.int64)
    return Penalties(rows, metadata.paths_within(windows), tokens, counts, np.array(amounts, np.float32))


def _draws(backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata) -> Draws:
    sampling_params = [sampler.sampling_params for sampler in metadata.samplers]
    seq_indices = metadata.seq_indices
    if not any(one.temperature for one in sampling_params):
        return Draws.greedy(len(seq_indices))
    floors = np.full(len(seq_indices), -np.inf)
    if any(one.filters for one in sampling_params):
        filters = [
            Filter(one.temperature, one.top_k, one.top_p, one.min_p) if one.filters else NO_FILTER
            for one in sampling_params
        ]
        floors = backend.cutoffs(logits, [filters[seq_index] for seq_index in seq_indices.tolist()])
    # These keys are those of `key_at`, for all rows at once.
    positions = np.array([sampler.position for sampler in metadata.samplers])[seq_indices] + metadata.depths
    sequence_keys = np.array([one.key for one in sampling_params], np.uint64)[seq_indices]
    keys = derive_each(sequence_keys, len(Stream) * positions + Stream.TARGET)
    temperatures = np.array([one.temperature for one in sampling_params], np.float64)[seq_indices]
    return Draws(temperatures, floors, keys)


def rows_of(logits: Logits, rows: list[int]) -> Logits:
    """The given rows; a view where they are consecutive."""
    start, end = rows[0], rows[0] + len(rows)
    if rows != list(range(start, end)):
        return logits[rows]
    return logits if len(rows) == len(logits) else logits[start:end]
