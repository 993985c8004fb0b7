"""Runs the filters and the draw as CUDA graphs, which are queued behind the pass while it still runs."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saguaro.ops.backend import Draws, Filter
from saguaro.ops.cuda import draw, filters
from saguaro.ops.cuda.capture import OutsideGraph, Work, capture_all
from saguaro.ops.cuda.launcher import Launcher
from saguaro.ops.cuda.sampling_table import FIELDS, FLOOR, table_for
from saguaro.ops.transfers import staged, upload

_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)
# The most tokens that a graph ranks in a row.
_CAPACITY = 64


class Ranks(NamedTuple):
    """Names a graph of the draw."""

    rows: int


class Floors(NamedTuple):
    """Names a graph of the filters."""

    rows: int
    has_top_k: bool
    has_top_p: bool


def _whole(work: Work) -> Callable[[OutsideGraph], None]:
    return lambda outside_graph: work()


class Sampling:
    """Its results stay on the device. Logits that fit no graph get the same kernels one by one."""

    def __init__(self, launcher: Launcher, device: torch.device, vocab: int = 0) -> None:
        """It has graphs for logits that are no wider than `vocab`."""
        self.vocab = vocab
        self._launcher = launcher
        self._device = device
        self._table = torch.zeros(_BUCKETS[-1], FIELDS.value, dtype=torch.int64, device=device)
        self._ranked = torch.empty(_BUCKETS[-1], _CAPACITY, 2, dtype=torch.float64, device=device)
        self._floors = torch.empty(_BUCKETS[-1], dtype=torch.float64, device=device)

        works: dict[Ranks | Floors, Work] = {}
        for rows in reversed(_BUCKETS if vocab else ()):
            works[Ranks(rows)] = partial(draw.rank, launcher, self._table, vocab, self._ranked[:rows])
            find_floors = partial(filters.find_floors, launcher, self._table, vocab, self._floors[:rows])
            for has_top_k, has_top_p in itertools.product((False, True), repeat=2):
                works[Floors(rows, has_top_k, has_top_p)] = partial(find_floors, has_top_k, has_top_p)
        # The table starts as padding, which is safe to run on.
        self._replays = capture_all(
            {name: _whole(work) for name, work in works.items()}, device, prepare=lambda name: None
        )

    def rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        """[rows, count, 2]: pairs of a score and a token."""
        rows, vocab = logits.shape
        bucket = self._bucket(logits) if count <= _CAPACITY else None
        table = table_for(logits, bucket or rows)
        table["temperature"][:rows] = draws.temperatures
        table["key"][:rows] = draws.keys
        table["count"][:rows] = count
        if not isinstance(draws.floors, Tensor):
            table["floor"][:rows] = draws.floors
        on_device = self._load(table, bucket)
        if isinstance(draws.floors, Tensor):
            on_device[:rows, FLOOR.value] = draws.floors.view(torch.int64)

        if bucket:
            self._replays[Ranks(bucket)]()
            return self._ranked[:rows, :count].clone()
        ranked = self._ranked.new_empty(rows, count, 2)
        draw.rank(self._launcher, on_device, vocab, ranked)
        return ranked

    def choose_and_rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        """[rows, 1 + count, 2]: each row's sample, and then its ranking under the same noise but with no floor."""
        ranked = self.rank(logits, draws.without_floors(), count)
        has_floors = isinstance(draws.floors, Tensor) or (draws.floors > -np.inf).any()
        return torch.cat([self.rank(logits, draws, 1) if has_floors else ranked[:, :1], ranked], 1)

    def floors(self, logits: Tensor, rules: Sequence[Filter]) -> Tensor:
        rows, vocab = logits.shape
        bucket = self._bucket(logits)
        table = table_for(logits, bucket or rows)
        table["temperature"][:rows] = [rule.temperature for rule in rules]
        table["top_k"][:rows] = [rule.top_k if 0 < rule.top_k < vocab else 0 for rule in rules]
        table["top_p"] = 1
        table["top_p"][:rows] = [rule.top_p for rule in rules]
        table["min_p_gap"][:rows] = [
            rule.temperature * math.log(rule.min_p) if rule.min_p else -math.inf for rule in rules
        ]
        searches = bool(table["top_k"].any()), bool((table["top_p"] < 1).any())
        on_device = self._load(table, bucket)

        if bucket:
            self._replays[Floors(bucket, *searches)]()
            return self._floors[:rows].clone()
        floors = self._floors.new_empty(rows)
        filters.find_floors(self._launcher, on_device, vocab, floors, *searches)
        return floors

    def _bucket(self, logits: Tensor) -> int | None:
        rows, vocab = logits.shape
        return next((bucket for bucket in _BUCKETS if bucket >= rows), None) if vocab <= self.vocab else None

    def _load(self, table: NDArray[np.void], bucket: int | None) -> Tensor:
        numbers = table.view(np.int64).reshape(len(table), FIELDS.value)
        if bucket is None:
            return upload(numbers, self._device)
        return self._table[:bucket].copy_(staged(numbers, self._device), non_blocking=True)
