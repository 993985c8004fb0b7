"""One rank's slice of a model, as in Megatron-LM (Shoeybi et al., arXiv 1909.08053).

A rank holds some heads, some of the MLP's units and some of the vocabulary. The projections into
them are cut by outputs and those out of them by inputs, so a layer needs two sums over the ranks.
"""

from dataclasses import dataclass

from saguaro.errors import OptionError
from saguaro.models import architecture as names
from saguaro.models.architecture import Architecture
from saguaro.ops.quantize import BLOCK

# Slices of a tensor's dimensions; none for all of it.
Part = tuple[slice, ...]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def check(self, shape: Architecture) -> None:
        divisors = [size for size in range(1, shape.heads + 1) if shape.heads % size == 0]
        sizes = [size for size in divisors if shape.kv_heads % size == 0 or size % shape.kv_heads == 0]
        if self.size not in sizes:
            raise OptionError(
                f"{shape.heads} attention heads on {shape.kv_heads} KV heads do not divide among {self.size} ranks; "
                f"tensor_parallel_size can be {', '.join(map(str, sizes))}"
            )

    def kv_heads(self, shape: Architecture) -> int:
        """Where there are fewer than ranks, each is held by all the ranks whose queries read it."""
        return max(1, shape.kv_heads // self.size)

    def tokens(self, shape: Architecture) -> slice:
        return self._share(shape.vocab)

    def part(self, tensor: str, shape: Architecture) -> Part:
        if self.size == 1:
            return ()
        if tensor in (names.EMBEDDING, names.HEAD):
            return (self.tokens(shape),)
        queries = self._share(shape.heads * shape.head_dim)
        first = self.rank * shape.kv_heads // self.size * shape.head_dim
        keys = slice(first, first + self.kv_heads(shape) * shape.head_dim)
        # Whole blocks, so that quantised weights are the same as on one rank.
        units = self._share(
            shape.intermediate, 1 if shape.intermediate % BLOCK or shape.intermediate < BLOCK * self.size else BLOCK
        )
        by_outputs = dict(zip((*names.QKV, *names.GATE_UP), (queries, keys, keys, units, units), strict=True))
        by_inputs = {names.ATTENTION_OUT: queries, names.DOWN: units}
        *path, kind = tensor.split(".")
        projection = ".".join(path[-2:])
        if projection in by_inputs and kind == "weight":
            return slice(None), by_inputs[projection]
        return (by_outputs[projection],) if projection in by_outputs else ()

    def has_bias(self, projection: str, shape: Architecture) -> bool:
        """One that goes into a sum over the ranks is added by the first alone."""
        return projection in shape.biased and (self.rank == 0 or projection not in (names.ATTENTION_OUT, names.DOWN))

    def _share(self, length: int, unit: int = 1) -> slice:
        return slice(*(length // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1)))


WHOLE = Shard()
