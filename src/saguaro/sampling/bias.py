"""Amounts that are added to some tokens' logits."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from saguaro.arrays import Ints
from saguaro.ops.backend import Biases, Logits, SamplingBackend


class Bias:
    """It is made once, and the samples of a request share it."""

    def __init__(self, amounts: Mapping[int, float]) -> None:
        self.tokens: Ints = np.fromiter(amounts, np.int64, len(amounts))
        self.amounts = np.fromiter(amounts.values(), np.float32, len(amounts))

    def __len__(self) -> int:
        return len(self.tokens)


class Ban(Bias):
    """Rules out some tokens at every position before `until`."""

    def __init__(self, tokens: Sequence[int], until: int) -> None:
        super().__init__(dict.fromkeys(tokens, -math.inf))
        self.until = until if tokens else 0


def add_biases(backend: SamplingBackend, logits: Logits, seq_indices: Ints, by_sequence: Sequence[Bias]) -> None:
    """`seq_indices` has each row's index in `by_sequence`, or -1. A list is padded only to others of about its size."""
    by_size: dict[int, dict[Bias, list[int]]] = defaultdict(lambda: defaultdict(list))
    for seq_index, bias in enumerate(by_sequence):
        if bias:
            by_size[len(bias).bit_length() // 3][bias].append(seq_index)
    for group in by_size.values():
        shape = (len(group), max(map(len, group)))
        tokens, amounts = np.full(shape, -1), np.zeros(shape, np.float32)
        places = np.full(len(by_sequence) + 1, -1)  # the last entry is for the rows without a sequence
        for place, (bias, its_indices) in enumerate(group.items()):
            tokens[place, : len(bias)], amounts[place, : len(bias)] = bias.tokens, bias.amounts
            places[its_indices] = place
        tokens[tokens >= logits.shape[1]] = -1  # a draft may lack the target's padding tokens
        backend.bias(logits, Biases(places[seq_indices], tokens, amounts))
