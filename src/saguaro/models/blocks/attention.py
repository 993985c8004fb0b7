"""Attention with grouped heads, and the variations that families make on it."""

from collections.abc import Callable
from dataclasses import dataclass

from saguaro.models.blocks.run import Mixing, Run, Value
from saguaro.models.blocks.weights import Part, Weights
from saguaro.models.rope import Rope
from saguaro.models.shard import Shard
from saguaro.ops.rules import CAUSAL, SIGMOID, Attending, KvShape


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int = 0  # how many positions a token sees; 0 for all
    has_head_norms: bool = False  # over each query and each key
    has_value_norm: bool = False  # with no weight
    has_gate: bool = False  # each head's query is followed by a gate for its output
    has_sinks: bool = False
    values_are_keys: bool = False  # as they are before their norm and rope
    borrows_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    growth: float = 0.0  # see Attending
    growth_period: int = 1
    block: int = CAUSAL
    input_width: int = 0  # where it is not that of the residual stream

    def __str__(self) -> str:
        return f"{self.heads} attention heads on {self.kv_heads} KV heads"

    def divides_among(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    def cache(self, shard: Shard) -> KvShape | None:
        if self.borrows_from is not None:
            return None
        return KvShape(len(self._own_kv_heads(shard)), self.head_dim, self.window > 0)

    def build(self, weights: Weights) -> Mixing:
        rule, dim = self._rule(weights), self.head_dim
        inputs = weights.projection(*self._inputs(weights))
        frequencies = weights.constant(self.rope.frequencies)
        layer = weights.layer if self.borrows_from is None else self.borrows_from
        assert layer is not None
        gates = rule.heads * dim * self.has_gate
        keys = len(self._own_kv_heads(weights.shard)) * dim * rule.stores
        end = gates + rule.heads * dim + keys * (1 if self.values_are_keys else 2)

        def mix(run: Run, x: Value) -> Value:
            ops = run.ops
            projected = run.project(x, inputs)
            qkv = ops.columns(projected, gates, end) if self.has_gate else projected
            if self.values_are_keys and rule.stores:
                qkv = ops.join(qkv, ops.columns(projected, end - keys, end))
            mixed = ops.attention(qkv, run.angles(self.rope, frequencies), run.caches[layer], rule)
            if self.has_gate:
                return ops.multiply(mixed, ops.activate(ops.columns(projected, 0, gates), SIGMOID))
            return mixed

        width = self.heads * dim
        out = Part("attn_output", (weights.hidden, width), columns=[weights.shard.share(width)])
        return Mixing(mix, weights.projection(out))

    def build_storing(self, weights: Weights) -> Callable[[Run, Value], None]:
        """A step that only adds its input's keys and values to the cache."""
        rule = self._rule(weights)._replace(heads=0, block=CAUSAL)
        keys_values = weights.projection(*self._inputs(weights)[-2:])
        frequencies, layer = weights.constant(self.rope.frequencies), weights.layer
        assert layer is not None and rule.stores and not self.values_are_keys

        def store(run: Run, x: Value) -> None:
            run.ops.store(run.project(x, keys_values), run.angles(self.rope, frequencies), run.caches[layer], rule)

        return store

    def _own_kv_heads(self, shard: Shard) -> range:
        """Where there are fewer than ranks, each is held by all the ranks whose queries read it."""
        first = shard.rank * self.kv_heads // shard.size
        return range(first, first + max(1, self.kv_heads // shard.size))

    def _inputs(self, weights: Weights) -> list[Part]:
        """The gates, queries, keys and values, as far as it has them."""
        dim, stride = self.head_dim, self.head_dim * (2 if self.has_gate else 1)
        width = self.input_width or weights.hidden
        starts = [head * stride for head in weights.shard.share(self.heads)]
        queries = Part("attn_q", (self.heads * stride, width), [range(at, at + dim) for at in starts])
        gates = queries._replace(rows=[range(at + dim, at + stride) for at in starts])
        parts = [gates, queries] if self.has_gate else [queries]
        if self.borrows_from is not None:
            return parts
        own = self._own_kv_heads(weights.shard)
        keys = Part("attn_k", (self.kv_heads * dim, width), [range(own.start * dim, own.stop * dim)])
        return [*parts, keys] if self.values_are_keys else [*parts, keys, keys._replace(role="attn_v")]

    def _rule(self, weights: Weights) -> Attending:
        heads, head = weights.shard.share(self.heads), (self.head_dim,)
        stores = self.borrows_from is None
        return Attending(
            heads=len(heads),
            scale=self.scale,
            window=self.window,
            stores=stores,
            query_norm=weights.vector(Part("attn_q_norm", head)) if self.has_head_norms else None,
            key_norm=weights.vector(Part("attn_k_norm", head)) if self.has_head_norms and stores else None,
            value_norm=weights.constant([1.0] * self.head_dim) if self.has_value_norm else None,
            eps=weights.eps,
            sinks=weights.vector(Part("attn_sinks", (self.heads,), [heads])) if self.has_sinks else None,
            growth=self.growth,
            growth_period=self.growth_period,
            block=self.block,
        )
