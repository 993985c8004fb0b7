"""Attention with grouped heads, and the variations that families make on it."""

from collections.abc import Callable
from dataclasses import dataclass

from saguaro.models.blocks.run import MixerSteps, Run, Value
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
    has_sinks: bool = False  # each head has a learned score that takes attention and has no value
    values_are_keys: bool = False  # the keys, before their norm and rope, also serve as the values
    borrows_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    growth: float = 0.0  # scores are multiplied by 1 + growth * log(1 + position // growth_period)
    growth_period: int = 1
    block: int = CAUSAL  # if not causal, a row sees the verified positions and this many more
    input_width: int = 0  # 0 for the width of the residual stream

    def __str__(self) -> str:
        return f"{self.heads} attention heads on {self.kv_heads} KV heads"

    def divides_among(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    def cache(self, shard: Shard) -> KvShape | None:
        if self.borrows_from is not None:
            return None
        return KvShape(len(self._own_kv_heads(shard)), self.head_dim, self.window > 0)

    def build(self, weights: Weights) -> MixerSteps:
        rule = self._rule(weights)
        inputs = weights.projection(*self._inputs(weights))
        frequencies = weights.constant(self.rope.frequencies)
        cache_layer = weights.layer if self.borrows_from is None else self.borrows_from
        assert cache_layer is not None

        # The projection's columns are the gates, queries, keys and values, as far as this layer has them.
        query_width = rule.heads * self.head_dim
        gate_width = query_width if self.has_gate else 0
        key_width = len(self._own_kv_heads(weights.shard)) * self.head_dim if rule.stores else 0
        value_width = 0 if self.values_are_keys else key_width
        end = gate_width + query_width + key_width + value_width

        def mix(run: Run, x: Value) -> Value:
            ops = run.ops
            projected = run.project(x, inputs)
            qkv = ops.columns(projected, gate_width, end) if self.has_gate else projected
            if self.values_are_keys and rule.stores:
                qkv = ops.join(qkv, ops.columns(projected, end - key_width, end))
            mixed = ops.attention(qkv, run.cos_sin(self.rope, frequencies), run.caches[cache_layer], rule)
            if self.has_gate:
                return ops.multiply(mixed, ops.activate(ops.columns(projected, 0, gate_width), SIGMOID))
            return mixed

        width = self.heads * self.head_dim
        out = Part("attn_output", (weights.hidden, width), columns=[weights.shard.share(width)])
        return MixerSteps(mix, weights.projection(out))

    def build_storing(self, weights: Weights) -> Callable[[Run, Value], None]:
        """A step that only adds its input's keys and values to the cache."""
        rule = self._rule(weights)._replace(heads=0, block=CAUSAL)
        keys_values = weights.projection(*self._inputs(weights)[-2:])
        frequencies = weights.constant(self.rope.frequencies)
        layer = weights.layer
        assert layer is not None and rule.stores and not self.values_are_keys

        def store(run: Run, x: Value) -> None:
            run.ops.store(run.project(x, keys_values), run.cos_sin(self.rope, frequencies), run.caches[layer], rule)

        return store

    def _own_kv_heads(self, shard: Shard) -> range:
        """This rank's KV heads. With more ranks than KV heads, every rank whose queries read a head holds a copy."""
        first = shard.rank * self.kv_heads // shard.size
        return range(first, first + max(1, self.kv_heads // shard.size))

    def _inputs(self, weights: Weights) -> list[Part]:
        """The projections of the input: gates, queries, keys and values, as far as this layer has them."""
        dim = self.head_dim
        stride = 2 * dim if self.has_gate else dim  # the rows of attn_q that belong to one head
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
        """The settings of the attention op, with the small weights that it applies itself."""
        heads = weights.shard.share(self.heads)
        norm_shape = (self.head_dim,)
        stores = self.borrows_from is None
        return Attending(
            heads=len(heads),
            scale=self.scale,
            window=self.window,
            stores=stores,
            query_norm=weights.vector(Part("attn_q_norm", norm_shape)) if self.has_head_norms else None,
            key_norm=weights.vector(Part("attn_k_norm", norm_shape)) if self.has_head_norms and stores else None,
            value_norm=weights.constant([1.0] * self.head_dim) if self.has_value_norm else None,
            eps=weights.eps,
            sinks=weights.vector(Part("attn_sinks", (self.heads,), [heads])) if self.has_sinks else None,
            growth=self.growth,
            growth_period=self.growth_period,
            block=self.block,
        )
