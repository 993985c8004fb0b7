"""One rank's slice of a model, as in Megatron-LM (Shoeybi et al., arXiv 1909.08053).

A rank holds some heads, some of each feed-forward's units and some of the vocabulary. The projections
into them are cut by outputs and those out of them by inputs, so a layer needs two sums over the ranks.
"""

from dataclasses import dataclass

from saguaro.ops.blocks import PIECE


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def share(self, length: int, unit: int = 1) -> range:
        """This rank's part of a dimension, in whole units."""
        units = length // unit
        start = units * self.rank // self.size
        stop = units * (self.rank + 1) // self.size
        return range(start * unit, stop * unit)

    def aligned_share(self, length: int) -> range:
        """A share of whole quantised blocks where that can be, so that the weights round as they do on one rank."""
        has_whole_blocks = length % PIECE == 0 and length >= PIECE * self.size
        return self.share(length, PIECE if has_whole_blocks else 1)


WHOLE = Shard()
