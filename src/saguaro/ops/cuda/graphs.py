"""Runs a pass as a CUDA graph: a batch is padded to the next bucket, and copied into a fixed buffer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from saguaro.kv.batch import TOKEN, Batch, ChosenOnDevice
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops.cuda.capture import OutsideGraph, capture_all
from saguaro.ops.cuda.inputs import Inputs, Sizes
from saguaro.ops.cuda.launcher import Features
from saguaro.ops.cuda.ops import Model, Results
from saguaro.ops.transfers import on_device, staged, upload

# Prompts, decoding, verification and draft steps are all just rows, so they share these.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Page-table entries in one batch: four million tokens of context.
TABLE_ENTRIES = 1 << 18

_ONLY_PADDING = Batch.of([], PAGE_SIZE)


class Passes:
    """What it returns holds until its next call. A batch that fits no graph runs the same kernels one by one."""

    def __init__(self, model: Model, features: Features, buckets: Sequence[int] = BUCKETS) -> None:
        self._run = partial(model.run, features)
        self._device = model.device
        most_rows = max(buckets, default=1)
        length = _sizes(most_rows).starts[-1] + TABLE_ENTRIES
        self._buffers = torch.zeros(2, length, dtype=torch.int32, device=self._device)  # the second is for `recent`
        self._given_states = torch.zeros(most_rows, model.state_width, device=self._device)

        # A pass of one padding row shows what the model reads and gives.
        self._reads_recent = True
        self._load(_ONLY_PADDING, 1)
        logits, states, self._reads_recent = self._run(self._loaded(1))
        self.logit_width: int = logits.shape[1]
        self._logits = logits.new_empty(most_rows, self.logit_width)
        self._emitted = None if states is None else states.new_empty(most_rows, states.shape[1])

        # The largest goes first, and sizes the memory that they share.
        works = {bucket: partial(self._run_loaded, bucket) for bucket in sorted(buckets, reverse=True)}
        replays = capture_all(works, self._device, prepare=partial(self._load, _ONLY_PADDING))
        self._replays = dict(sorted(replays.items()))

    def __call__(self, batch: Batch) -> Results:
        bucket = next((bucket for bucket in self._replays if bucket >= len(batch.rows)), None)
        if bucket is None or batch.page_size != PAGE_SIZE or len(batch.pages) + len(batch.slots) > TABLE_ENTRIES:
            return self._run(uploaded(batch, self._device))
        self._load(batch, bucket)
        self._replays[bucket]()
        emitted = None if self._emitted is None else self._emitted[:bucket]
        return Results(self._logits[: len(batch.outputs)], emitted, self._reads_recent)

    def _load(self, batch: Batch, bucket: int) -> None:
        views = (batch, batch.for_recent()) if self._reads_recent else (batch,)
        for index, view in enumerate(views):
            packed = staged(_sizes(bucket).pack(view), self._device)
            self._buffers[index, : len(packed)].copy_(packed, non_blocking=True)
            if batch.chosen is not None:
                _apply_chosen(_sizes(bucket).unpack(self._buffers[index], PAGE_SIZE), view, batch.chosen)
        if batch.states is not None:
            self._given_states[: len(batch.states)].copy_(on_device(batch.states, self._device))

    def _loaded(self, bucket: int) -> Inputs:
        whole, recent = (_sizes(bucket).unpack(buffer, PAGE_SIZE) for buffer in self._buffers)
        return replace(whole, states=self._given_states[:bucket], recent=recent)

    def _run_loaded(self, bucket: int, outside_graph: OutsideGraph) -> None:
        """Like a graph, it sees nothing but the fixed buffers."""
        logits, emitted, _ = self._run(self._loaded(bucket), outside_graph)
        self._logits[:bucket] = logits
        if self._emitted is not None and emitted is not None:
            self._emitted[:bucket] = emitted


def uploaded(batch: Batch, device: torch.device) -> Inputs:
    """The inputs of a pass outside the graphs."""
    sizes = Sizes.of(batch)

    def inputs_of(view: Batch) -> Inputs:
        inputs = sizes.unpack(upload(sizes.pack(view), device), batch.page_size)
        if batch.chosen is not None:
            _apply_chosen(inputs, view, batch.chosen)
        return inputs

    whole = inputs_of(batch)
    states = None if batch.states is None else on_device(batch.states, device).contiguous()
    return replace(whole, states=states, recent=whole if batch.recent is None else inputs_of(batch.recent))


def _apply_chosen(inputs: Inputs, batch: Batch, chosen: ChosenOnDevice) -> None:
    """Gives each row the token and the ancestors that the device has picked for it."""
    count = len(batch.rows)
    inputs.rows[:count, TOKEN] = chosen.tokens
    private_slots: Tensor = inputs.tables[len(batch.pages) :][: len(batch.slots)].view(count, -1)
    nearest = private_slots[:, -chosen.ancestors.shape[1] :]
    nearest.copy_(nearest.gather(0, chosen.ancestors))


def _sizes(bucket: int) -> Sizes:
    return Sizes(bucket, bucket, bucket)
