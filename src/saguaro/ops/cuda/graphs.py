"""Runs a pass as a CUDA graph where it can: a batch is padded to the next bucket, and copied into a fixed buffer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from saguaro.kv.batch import PAGES_AT, POSITION, SHARED, TOKEN, Batch, ChosenOnDevice
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops.cuda.inputs import Inputs, NeedsHost, Prompt, Sizes
from saguaro.ops.transfers import download, staged, upload

# Decoding, verification and draft steps are all just rows, so they share these.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Page-table entries in one batch: four million tokens of context.
TABLE_ENTRIES = 1 << 18
# From this many rows of one prompt on, gathering its keys for flash attention costs little.
PROMPT_ROWS = 128

_ONLY_PADDING = Batch.of([], PAGE_SIZE)._replace(recent=Batch.of([], PAGE_SIZE))


class OnDevice(NamedTuple):
    logits: Tensor
    states: Tensor | None  # that the pass emitted


class Passes:
    """What it returns holds until its next call."""

    def __init__(self, run: Callable[[Inputs], OnDevice], device: torch.device, state_width: int = 0) -> None:
        self._run, self._device = run, device
        size = _sizes(BUCKETS[-1]).starts[-1] + TABLE_ENTRIES
        self._buffer, self._recent_buffer = (torch.zeros(size, dtype=torch.int32, device=device) for _ in range(2))
        self._given_states = torch.zeros(BUCKETS[-1], state_width, device=device)
        self._logits = torch.empty(0)
        self._emitted: Tensor | None = None
        # Without a GPU a replay is a call that, like a graph, sees nothing but the buffer.
        self._replays: dict[int, Callable[[], None]] = {bucket: partial(self._fixed, bucket) for bucket in BUCKETS}
        try:
            self._load(_ONLY_PADDING, 1)
            self._run(self._loaded(1))
        except NeedsHost:
            self._replays = {}
        if self._replays and device.type == "cuda":
            self._capture()

    def __call__(self, batch: Batch) -> OnDevice:
        prompts = self._prompts(batch)
        bucket = next((bucket for bucket in self._replays if bucket >= len(batch.rows)), None)
        if bucket and not prompts and len(batch.pages) + len(batch.slots) < TABLE_ENTRIES:
            self._load(batch, bucket)
            self._replays[bucket]()
            emitted = None if self._emitted is None else self._emitted[:bucket]
            return OnDevice(self._logits[: len(batch.outputs)], emitted)
        if batch.chosen is not None:
            _choose_on_host(batch, batch.chosen)
        sizes = Sizes(len(batch.rows), prompts[0].rows.start if prompts else len(batch.rows), len(batch.outputs))
        inputs = sizes.unpack(upload(sizes.pack(batch), self._device), prompts, batch)
        if batch.recent is not None:
            inputs = replace(inputs, recent=sizes.unpack(upload(sizes.pack(batch.recent), self._device)))
        if batch.states is not None:
            inputs = replace(inputs, states=upload(batch.states, self._device))
        logits, emitted = self._run(inputs)
        return OnDevice(logits.float(), emitted)

    def _load(self, batch: Batch, bucket: int) -> None:
        for buffer, own in ((self._buffer, batch), (self._recent_buffer, batch.recent)):
            if own is not None:
                packed = staged(_sizes(bucket).pack(own), self._device)
                buffer[: len(packed)].copy_(packed, non_blocking=True)
                if batch.chosen is not None:
                    inputs = _sizes(bucket).unpack(buffer)
                    private = inputs.tables[1 + len(own.pages) :][: len(own.slots)]
                    _choose(inputs.rows[: len(own.rows)], private, batch.chosen)
        if batch.states is not None:
            self._given_states[: len(batch.states)].copy_(staged(batch.states, self._device), non_blocking=True)

    def _loaded(self, bucket: int) -> Inputs:
        whole, recent = map(_sizes(bucket).unpack, (self._buffer, self._recent_buffer))
        return replace(whole, states=self._given_states[:bucket], recent=recent)

    def _fixed(self, bucket: int) -> None:
        logits, emitted = self._run(self._loaded(bucket))
        if not len(self._logits):
            self._logits = logits.new_empty(BUCKETS[-1], logits.shape[1], dtype=torch.float32)
        self._logits[:bucket] = logits
        if emitted is not None:
            if self._emitted is None:
                self._emitted = emitted.new_empty(BUCKETS[-1], emitted.shape[1])
            self._emitted[:bucket] = emitted

    def _capture(self) -> None:
        """All at once, since compiling a kernel in mid-round would miss a deadline. The largest sizes the pool."""
        # cuBLAS keeps a workspace for each stream. Two models that run side by side must not share one.
        stream, pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._device)
        for bucket in reversed(BUCKETS):
            with torch.cuda.stream(stream):
                self._load(_ONLY_PADDING, bucket)
                self._fixed(bucket)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._fixed(bucket)
            self._replays[bucket] = graph.replay

    def _prompts(self, batch: Batch) -> tuple[Prompt, ...]:
        """The runs of consecutive rows from the first long one on. The scheduler puts prompts last."""
        rows = batch.rows
        # Rows with private slots belong to trees, and flash attention cannot take them.
        start = int(np.flatnonzero(rows[:, SHARED] != rows[:, POSITION] + 1).max(initial=-1)) + 1
        if len(rows) - start < PROMPT_ROWS:
            return ()
        is_break = (np.diff(rows[start:, PAGES_AT]) != 0) | (np.diff(rows[start:, POSITION]) != 1)
        breaks = np.flatnonzero(is_break) + start + 1
        runs = list(map(slice, [start, *breaks.tolist()], [*breaks.tolist(), len(rows)]))
        first = next((index for index, run in enumerate(runs) if run.stop - run.start >= PROMPT_ROWS), len(runs))
        slots = [upload(batch.visible_slots(run.stop - 1), self._device) for run in runs[first:]]
        return tuple(map(Prompt, runs[first:], slots))


def _choose(rows: Tensor, private_slots: Tensor, chosen: ChosenOnDevice) -> None:
    rows[:, TOKEN] = chosen.tokens
    nearest = private_slots.view(len(rows), -1)[:, -chosen.ancestors.shape[1] :]
    nearest.copy_(nearest.gather(0, chosen.ancestors))


def _choose_on_host(batch: Batch, chosen: ChosenOnDevice) -> None:
    """For a pass whose ops read the batch there. It waits for the device."""
    on_host = ChosenOnDevice(*(torch.from_numpy(download(part)) for part in chosen))
    for own in filter(None, (batch, batch.recent)):
        _choose(torch.from_numpy(own.rows), torch.from_numpy(own.slots), on_host)


def _sizes(bucket: int) -> Sizes:
    return Sizes(bucket, bucket, bucket)
