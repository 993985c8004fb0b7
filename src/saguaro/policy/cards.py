"""The time of a pass on a GPU, estimated from the model's size and the card's data sheet."""

from dataclasses import dataclass

from saguaro.theory.curves import Curve


@dataclass(frozen=True)
class Card:
    gb_per_s: float
    tflops: float  # dense, at 16 bits
    memory_gb: float


# From the maker's data sheets. The first three are the SXM forms.
CARDS = {
    "a100": Card(2039, 312, 80),
    "h100": Card(3350, 989, 80),
    "h200": Card(4800, 989, 141),
    "l40s": Card(864, 362, 48),
    "rtx3090": Card(936, 71, 24),
    "rtx4090": Card(1008, 165, 24),
    "rtx5090": Card(1792, 209, 32),
}
# These four are assumptions. They were chosen with the paper's two plain-decoding speeds in view.
_BANDWIDTH_SHARE, _ARITHMETIC_SHARE = 0.85, 0.6  # of the data sheet's, that kernels reach
_LAYER_S = 50e-6  # a layer's small kernels, and the gaps between all of its kernels
_ALL_REDUCE_S = 15e-6  # a layer needs two


@dataclass(frozen=True)
class Workload:
    """What one pass reads and multiplies."""

    layers: int
    parameters: int
    weight_bytes: float  # that every pass reads
    kv_bytes: float  # of one sequence's context
    expert_bytes: float = 0  # of all the experts
    chosen_share: float = 0  # of them, for one row


def pass_times(work: Workload, card: Card, ranks: int, batch: int) -> Curve:
    """Reading and multiplying overlap only in part, so they are added. Rows are taken to choose experts at random."""
    layer_s = _LAYER_S + (2 * _ALL_REDUCE_S if ranks > 1 else 0)
    row_s = 2 * work.parameters / (ranks * card.tflops * 1e12 * _ARITHMETIC_SHARE)

    def pass_s(rows: int) -> float:
        expert_bytes = work.expert_bytes * (1 - (1 - work.chosen_share) ** rows)
        read_bytes = work.weight_bytes + expert_bytes + batch * work.kv_bytes
        return read_bytes / (ranks * card.gb_per_s * 1e9 * _BANDWIDTH_SHARE) + work.layers * layer_s + rows * row_s

    # Without experts the time is a line.
    doublings = 11 if work.expert_bytes else 2
    return Curve({2**power: pass_s(2**power) for power in range(doublings)})
