"""Sampling on the host from rows that have logits for only a few tokens. Its time does not grow with the vocabulary.

A head that drafts a block on a GPU downloads each row's best tokens once, and every later step picks from those here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from saguaro.arrays import Doubles, Flags, Floats, Ints
from saguaro.ops import noise
from saguaro.ops.backend import Biases, Draws, Filter, Penalties, Ranking
from saguaro.ops.cpu import CpuBackend


@dataclass
class SparseLogits:
    """Stands for logits in which every other token has minus infinity. Of an array it has only the shape."""

    tokens: Ints  # [rows, count]: distinct in a row, and padded with -1
    logits: Floats
    vocab: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.vocab

    def __len__(self) -> int:
        return len(self.tokens)

    def look_up(self, list_indices: Ints, tokens: Ints, amounts: Floats) -> Floats:
        """For each token here, the amount that its row's list has for it, or 0. The lists are padded with -1."""
        found = np.zeros_like(self.logits)
        by_token = np.zeros(self.vocab + 1, np.float32)  # the padding lands on the last entry
        for index, (own_tokens, own_amounts) in enumerate(zip(tokens, amounts, strict=True)):
            rows = list_indices == index
            by_token[own_tokens] = own_amounts
            by_token[-1] = 0
            found[rows] = by_token[self.tokens[rows]]
            by_token[own_tokens] = 0
        return found


class SparseSampling:
    """A `SamplingBackend` whose logits are `SparseLogits`."""

    def __init__(self) -> None:
        self._cpu = CpuBackend()  # for what does not depend on the tokens' ids

    def spread(self, logits: Floats, tokens: Ints, vocab: int) -> SparseLogits:
        is_token = (tokens >= 0) & (tokens < vocab)
        return SparseLogits(np.where(is_token, tokens, -1), np.where(is_token, logits, np.float32(-np.inf)), vocab)

    def bias(self, logits: SparseLogits, biases: Biases) -> None:
        logits.logits += logits.look_up(*biases)

    def penalize(self, logits: SparseLogits, penalties: Penalties) -> None:
        seq_indices, paths, tokens, counts, amounts = penalties
        # One more than the count, so that a token of the prompt differs from one that is not in the history.
        in_history = logits.look_up(seq_indices, tokens.astype(np.int64), counts + 1)
        in_path = (logits.tokens[:, :, None] == paths[:, None, :]).sum(2, dtype=np.float32)
        generated = np.maximum(in_history - 1, 0) + in_path
        repetition, frequency, presence = np.hsplit(amounts[seq_indices], 3)
        plain = logits.logits
        scaled = np.where(plain > 0, plain / repetition, plain * repetition)
        penalized = scaled - frequency * generated - presence * np.sign(generated)
        logits.logits = np.where(in_history + in_path > 0, penalized, plain)

    def keep(self, logits: SparseLogits, rows: Ints, allowed: Flags) -> None:
        is_allowed = np.take_along_axis(allowed, logits.tokens[rows], 1)
        logits.logits[rows] = np.where(is_allowed, logits.logits[rows], -np.inf)

    def cutoffs(self, logits: SparseLogits, filters: Sequence[Filter]) -> Doubles:
        return self._cpu.cutoffs(logits.logits, filters)

    def normalizers(self, logits: SparseLogits, rules: Sequence[tuple[float, float]]) -> list[float]:
        return self._cpu.normalizers(logits.logits, rules)

    def draw(self, logits: SparseLogits, draws: Draws, count: int) -> Ranking:
        scores = np.where(logits.logits >= draws.floors[:, None], logits.logits, -np.inf)
        scores = scores + draws.temperatures[:, None] * noise.gumbel_each(draws.keys[:, None], logits.tokens)
        order = np.lexsort((logits.tokens, -scores))[:, :count]
        ranking = Ranking(np.full((len(logits), count), -1), np.full((len(logits), count), -np.inf, np.float32))
        best = np.take_along_axis(scores, order, 1)
        ranking.scores[:, : best.shape[1]] = best
        ranking.tokens[:, : best.shape[1]] = np.where(best > -np.inf, np.take_along_axis(logits.tokens, order, 1), -1)
        return ranking

    def draw_and_rank(self, logits: SparseLogits, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        return self.draw(logits, draws, 1).tokens[:, 0], self.draw(logits, draws.without_floors(), count)
