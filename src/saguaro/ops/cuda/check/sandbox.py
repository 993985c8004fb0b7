"""Runs a model's pass on small caches of its own and without the other ranks, so that a check disturbs nothing."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from saguaro.kv.batch import POSITION, Batch, MaskedBlock, Span
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops.cuda import online_softmax
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.ops import CudaOps, Model
from saguaro.ops.cuda.values import Value
from saguaro.ops.reference_mixers import Int8Cache, KvCache, Memory
from saguaro.ops.rules import CAUSAL

# The rows that are compared. Half lie before the end of attention's first chunk, and half after it.
ROWS = 4
# Any vocabulary has this many tokens.
_VOCAB = 64
_OPS_WITH_CACHES = {"attention": 2, "store": 2, "convolve": 1, "delta_net": 1}  # with the cache's place


class Width(NamedTuple):
    """Stands for activations among the arguments of a call."""

    columns: int


class Call(NamedTuple):
    op: str
    arguments: tuple[Any, ...]


class Sandbox:
    def __init__(self, model: Model) -> None:
        self._length = online_softmax.CHUNK.value + ROWS // 2
        # The last pages come first in memory, so a recurrent layer needs a log for only the first few slots.
        self._pages = list(reversed(range(self._length // PAGE_SIZE + 2)))
        self._caches: dict[int, KvCache | Memory] = {}  # by the identity of the cache that each stands for
        self._state_width = model.state_width
        self.calls: dict[object, Call] = {}  # one of each kind that `recording` has made
        self.model = replace(model, forward=lambda ops: model.forward(_SandboxedOps(self, ops, False)))
        self.recording = replace(model, forward=lambda ops: model.forward(_SandboxedOps(self, ops, True)))

    def ways(self) -> dict[str, list[Batch]]:
        """Passes to run in order. Each way gives the logits of the same rows."""
        text = random.Random(0).choices(range(_VOCAB), k=self._length)
        start = self._length - ROWS
        rules = [call.arguments[-1] for call in self.calls.values() if call.op == "attention"]
        if (block := max((rule.block for rule in rules), default=CAUSAL)) != CAUSAL:
            # Such a draft's rows see each other, so there is only one way to run them.
            size = max(1, block)
            rows = MaskedBlock([text[0]] * size, start, self._pages, list(range(size)), size)
            return {"in a block": [self._with_states(Batch.of_blocks([rows], PAGE_SIZE))]}

        # The prompt leaves a recurrent layer's state, as it was before these rows, for the others to go on from.
        prompt = Span(text, 0, self._pages, ROWS, saves={start - 1: 1})
        # The first node is a sibling that takes the place of the path, which so gets private slots.
        tree = Span([text[0], *text[start:]], start, self._pages, ROWS, [-1, -1, *range(1, ROWS)], state=1)
        alone = [Span([text[at]], at, self._pages, 1, state=1) for at in range(start, self._length)]
        spans = {"in a prompt": [prompt], "in a tree": [tree], "alone": alone}
        return {way: [self._with_states(Batch.of([span], PAGE_SIZE)) for span in own] for way, own in spans.items()}

    def cache_for(self, real: KvCache | Memory) -> KvCache | Memory:
        if id(real) not in self._caches:
            self._caches[id(real)] = self.random_cache(real)
        return self._caches[id(real)]

    def random_cache(self, like: KvCache | Memory) -> KvCache | Memory:
        """The same each time. Its numbers are small, so that rounding does not decide a softmax."""
        if isinstance(like, Tensor):
            return random_like(like, (2, len(self._pages) * PAGE_SIZE, *like.shape[2:])) / 4
        if isinstance(like, Int8Cache):
            heads = (2, len(self._pages) * PAGE_SIZE, like.codes.shape[2])
            codes = (32 * random_like(like.scales, (*heads, like.codes.shape[3]))).clamp(-127, 127).to(torch.int8)
            return Int8Cache(codes, like.scales.new_full((*heads, 1), 1 / 128))
        counts = (2, 2, 3 * PAGE_SIZE, 3 * PAGE_SIZE)
        return Memory(*(random_like(part, (n, *part.shape[1:])) / 4 for n, part in zip(counts, like, strict=True)))

    def _with_states(self, batch: Batch) -> Batch:
        """A head's row gets a made-up state that follows from its position."""
        if not self._state_width:
            return batch
        angles = np.outer(batch.rows[:, POSITION] + 1, np.arange(self._state_width))
        return batch._replace(states=np.sin(angles).astype(np.float32))


class _SandboxedOps:
    """Hands each op on to the real ones."""

    def __init__(self, sandbox: Sandbox, ops: Any, is_recording: bool) -> None:
        self._sandbox = sandbox
        self._ops: CudaOps = ops
        self._is_recording = is_recording

    def __getattr__(self, op: str) -> Any:
        return partial(self._call, op)

    def all_reduce(self, x: Value, reduce: object) -> Value:
        """The ranks may not run the same checks, since their cards may differ."""
        return x

    def on_host(self, stage: Any, inputs: Sequence[Value]) -> list[Value]:
        """The CPU's part of a split model is not what is checked, and its caches must not be touched."""
        return self._ops.on_host(stage.stand_in(), inputs)

    def _call(self, op: str, *given: Any) -> Any:
        arguments = list(given)
        if (place := _OPS_WITH_CACHES.get(op)) is not None:
            arguments[place] = self._sandbox.cache_for(arguments[place])
        if self._is_recording:
            kept = tuple(Width(self._ops.tensor(one).shape[1]) if isinstance(one, Value) else one for one in arguments)
            self._sandbox.calls.setdefault((op, _kind_of(kept)), Call(op, kept))
        return getattr(self._ops, op)(*arguments)


def _kind_of(argument: Any) -> object:
    """All of an argument that picks a kernel or a path through one, without the numbers in its tensors."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if isinstance(argument, CudaMatrix):
        return argument.form, _kind_of(argument.arrays), _kind_of(argument.order)
    if isinstance(argument, tuple | list):
        return tuple(map(_kind_of, argument))
    return argument


def random_like(like: Tensor, shape: Sequence[int], seed: int = 0) -> Tensor:
    noise = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=noise, dtype=like.dtype, device=like.device)
