"""The one decoder, written over the back end's ops."""

import functools
from dataclasses import dataclass

import torch

from saguaro.models.architecture import Architecture
from saguaro.models.shard import Shard
from saguaro.ops.backend import Cache, CacheShape, HeadNorm, Matrix, Ops, Reduce, T, Vector

# Several projections of one input. They are one matrix, unless a file has quantised them differently.
Projections = tuple[Matrix, ...]


@dataclass(frozen=True)
class Layer:
    attention_norm: Vector
    qkv: Projections
    head_norm: HeadNorm | None
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Projections
    down: Matrix


@dataclass(frozen=True)
class Decoder:
    """Weights only. The KV cache is an argument, so several engines can share one decoder."""

    architecture: Architecture
    shard: Shard
    kv_dtype: torch.dtype
    embedding: Matrix
    frequencies: Vector
    layers: tuple[Layer, ...]
    final_norm: Vector
    head: Matrix

    def cache_shape(self, slots: int) -> CacheShape:
        shape = self.architecture
        return CacheShape(shape.layers, slots, self.shard.kv_heads(shape), shape.head_dim, self.kv_dtype)

    def forward(self, ops: Ops[T], cache: Cache, reduce: Reduce | None = None) -> T:
        """The logits of the rows that want them, for this shard's tokens. `reduce` sums over the shards."""

        def all_reduce(part: T) -> T:
            return part if reduce is None else ops.all_reduce(part, reduce)

        def project(x: T, matrices: Projections) -> T:
            return functools.reduce(ops.join, [ops.linear(x, matrix) for matrix in matrices])

        eps = self.architecture.eps
        x = all_reduce(ops.embed(self.embedding, self.shard.tokens(self.architecture).start))
        cos_sin = ops.rotary(self.frequencies, self.architecture.rope.scale)
        for index, layer in enumerate(self.layers):
            qkv = project(ops.norm(x, layer.attention_norm, eps), layer.qkv)
            mixed = ops.attention(qkv, cos_sin, cache, index, layer.head_norm)
            if layer is self.layers[-1]:
                # The other rows have written their last keys and values, and are done.
                x, mixed = ops.outputs(x), ops.outputs(mixed)
            x = ops.add(x, all_reduce(ops.linear(mixed, layer.attention_out)))
            hidden = ops.gate(project(ops.norm(x, layer.mlp_norm, eps), layer.gate_up))
            x = ops.add(x, all_reduce(ops.linear(hidden, layer.down)))
        return ops.linear(ops.norm(x, self.final_norm, eps), self.head)
