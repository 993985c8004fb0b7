"""A stand-in for the draft's GPU, under the engine's own rollouts and beam search.

A pass is queued and the host goes on, as with a real device. The pass starts when the one before it has ended, takes
its assumed time, and cannot be called back. The host waits only where it reads a result. The stand-in's own work is
a look-up in rankings that are made beforehand, and falls within the time of the pass.
"""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.paper.stand_in import Pace, Replay, ReplayRunner, wait_until
from saguaro.arrays import Doubles, Floats, Ints
from saguaro.drafters.rollout.drafter import RolloutDrafter
from saguaro.kv.batch import Batch
from saguaro.machine.device import Cuda
from saguaro.ops.backend import Draws, Filter, Ranking
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.cuda.draw import as_ranking


class PacedGpu(CudaBackend):
    """In place of a row of logits it takes one number, which says where in the recording that row is."""

    def __init__(self, logits: Floats) -> None:
        super().__init__("cpu")
        torch.set_num_threads(1)
        logits = logits.reshape(-1, logits.shape[-1])
        tokens = (-logits).argsort(1, kind="stable")
        # [places, ranks, 2]: pairs of a score and a token, as ops/cuda/draw.py gives them.
        self._rankings: Doubles = np.stack([np.take_along_axis(logits, tokens, 1), tokens], 2).astype(np.float64)
        self._idle_at_s = 0.0

    def queue(self, seconds: float) -> None:
        self._idle_at_s = max(self._idle_at_s, time.perf_counter()) + seconds

    def is_busy(self) -> bool:
        return time.perf_counter() < self._idle_at_s

    def synchronize(self) -> None:
        wait_until(self._idle_at_s)

    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        ranked = self._ranked(logits, count)
        self.synchronize()
        return as_ranking(ranked)

    def choose_and_rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        ranked = self._ranked(logits, count)
        return torch.from_numpy(np.concatenate([ranked[:, :1], ranked], 1))

    def cutoffs(self, logits: Tensor, filters: Sequence[Filter]) -> Tensor:
        """Only the speculator's warm-up has filters, and they rule nothing out here."""
        return torch.full((len(logits),), -math.inf, dtype=torch.float64)

    def draw_and_rank(self, logits: Tensor, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        ranking = self.draw(logits, draws, count)
        return ranking.tokens[:, 0].copy(), ranking

    def _ranked(self, places: Tensor, count: int) -> Doubles:
        """It adds no noise, since the recorded scores have theirs."""
        return self._rankings[places.numpy()[:, 0], :count]


class QueueingRunner(ReplayRunner):
    backend: PacedGpu

    def __init__(self, replay: Replay, latency: Pace) -> None:
        super().__init__(replay, PacedGpu(replay.draft))
        self._latency = latency

    def run(self, batch: Batch) -> Tensor:
        self.backend.queue(self._latency(len(batch.rows)))
        return torch.from_numpy(self.places_in_recording(batch))


class PacedRollouts(RolloutDrafter):
    def __init__(self, replay: Replay, latency: Pace, num_candidates: int) -> None:
        runner = QueueingRunner(replay, latency)
        super().__init__(runner, replay.vocab, Cuda.max_rows, num_candidates)
        self._gpu = runner.backend

    def is_running(self) -> bool:
        return bool(self._unread) and self._gpu.is_busy()

    def _download(self, table: Tensor) -> Doubles:
        self._gpu.synchronize()
        return super()._download(table)
