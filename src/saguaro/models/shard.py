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
        start, stop = (length // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def units(self, length: int) -> range:
        """In whole blocks where it can be, so that quantised weights are the same as on one rank."""
        return self.share(length, 1 if length % PIECE or length < PIECE * self.size else PIECE)


WHOLE = Shard()
