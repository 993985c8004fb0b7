"""The time of a pass, estimated from the model's size and the data sheets of a card and of the CPU beside it."""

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
    "rtx3060": Card(360, 25, 12),
    "rtx3090": Card(936, 71, 24),
    "rtx4060": Card(272, 30, 8),
    "rtx4070": Card(504, 58, 12),
    "rtx4080": Card(717, 97, 16),
    "rtx4090": Card(1008, 165, 24),
    "rtx5070": Card(672, 62, 12),
    "rtx5090": Card(1792, 209, 32),
}
# These four are assumptions. They were chosen with the paper's two plain-decoding speeds in view.
_BANDWIDTH_SHARE, _ARITHMETIC_SHARE = 0.85, 0.6  # of the data sheet's, that kernels reach
_LAYER_S = 50e-6  # a layer's small kernels, and the gaps between all of its kernels
_ALL_REDUCE_S = 15e-6  # a layer needs two
# To the CPU and back: two small copies, a wait, and the launch of the next graph. This is an assumption too.
_CROSSING_S = 100e-6


@dataclass(frozen=True)
class Host:
    """The defaults are a desktop's, with two channels of DDR5."""

    cores: int = 8
    gb_per_s: float = 80


# What the CPU kernels reach on quantised weights, as docs/performance.md has it for Zen 4.
_HOST_BANDWIDTH_SHARE = 0.85
_CORE_MULTIPLY_ADDS_PER_S = 115e9


def card_named(name: str) -> Card | None:
    """Takes a name such as "NVIDIA GeForce RTX 4070"."""
    letters = "".join(filter(str.isalnum, name)).lower()
    return next((card for known, card in CARDS.items() if known in letters), None)


@dataclass(frozen=True)
class Workload:
    """What one pass reads and multiplies."""

    layers: int
    parameters: int
    weight_bytes: float  # that every pass reads
    kv_bytes: float  # of one sequence's context
    expert_bytes: float = 0  # of all the experts
    chosen_share: float = 0  # of them, for one row

    def read_bytes(self, rows: int, batch: int) -> float:
        """Rows are taken to choose experts at random."""
        return self.weight_bytes + self.expert_bytes * (1 - (1 - self.chosen_share) ** rows) + batch * self.kv_bytes


def pass_times(work: Workload, card: Card, ranks: int, batch: int) -> Curve:
    """Reading and multiplying overlap only in part, so they are added."""
    layer_s = _LAYER_S + (2 * _ALL_REDUCE_S if ranks > 1 else 0)
    row_s = 2 * work.parameters / (ranks * card.tflops * 1e12 * _ARITHMETIC_SHARE)

    def pass_s(rows: int) -> float:
        return (
            work.read_bytes(rows, batch) / (ranks * card.gb_per_s * 1e9 * _BANDWIDTH_SHARE)
            + work.layers * layer_s
            + rows * row_s
        )

    # Without experts the time is a line.
    doublings = 11 if work.expert_bytes else 2
    return Curve({2**power: pass_s(2**power) for power in range(doublings)})


def split_pass_times(on_host: Workload, host: Host, on_card: Workload | None, card: Card, crossings: int) -> Curve:
    """For one sequence. The two parts take turns, and on the CPU reading and multiplying overlap."""
    card_s = pass_times(on_card, card, 1, 1) if on_card else Curve({1: 0.0})

    def pass_s(rows: int) -> float:
        read_s = on_host.read_bytes(rows, 1) / (host.gb_per_s * 1e9 * _HOST_BANDWIDTH_SHARE)
        multiply_s = rows * on_host.parameters / (host.cores * _CORE_MULTIPLY_ADDS_PER_S)
        return max(read_s, multiply_s) + float(card_s(rows)) + crossings * _CROSSING_S

    return Curve({rows: pass_s(rows) for rows in (*range(1, 17), 32, 64, 128)})
