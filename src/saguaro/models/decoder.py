"""The one decoder, written over the back end's ops. It knows blocks, and no family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from saguaro.models.blocks.layer import LayerStep
from saguaro.models.blocks.run import Run, Value, build_norm
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Part, Weights
from saguaro.models.shard import Shard
from saguaro.ops.backend import Ops, Reduce, T
from saguaro.ops.rules import TANH, Cache

if TYPE_CHECKING:
    from saguaro.models.architecture import Architecture


@dataclass(frozen=True)
class Decoder:
    """Weights only. The caches are an argument, so several engines can share one decoder."""

    architecture: "Architecture"
    shard: Shard
    kv_dtype: str
    steps: Callable[[Run], Value]

    def forward(self, ops: Ops[T], caches: Mapping[int, Cache], reduce: Reduce | None = None) -> T:
        """The logits of the rows that want them, for this shard's tokens. `reduce` sums over the shards."""
        logits: T = self.steps(Run(ops, caches, reduce))
        return logits


def build(shape: "Architecture", weights: Weights, each: Callable[..., Iterable[Any]] = map) -> Callable[[Run], Value]:
    """Asks for every weight, and returns the pass. `each` is a `map`, which may build the layers in parallel."""
    tokens = weights.shard.share(shape.vocab)
    table = Part(EMBEDDING.role, (shape.vocab, shape.hidden), [tokens])
    # The largest tensors go first, while their temporary copies have room.
    [embedding] = weights.projection(table, kind="table")
    head = weights.head(table._replace(role=HEAD.role), embedding)
    token_inputs = shape.token_inputs.build_source(weights, len(shape.layers)) if shape.token_inputs else None
    embedding_scale = shape.embedding_scale * (weights.rounded(shape.hidden**0.5) if shape.scales_by_width else 1)
    last_writer = max(shape.caches())

    def build_layer(index: int) -> LayerStep:
        return shape.layers[index].build(weights.of_layer(index), shape.token_inputs, narrows=index == last_writer)

    layers = list(each(build_layer, range(len(shape.layers))))
    final_norm = build_norm(weights, "output_norm")

    def steps(run: Run) -> Value:
        x = run.scale(run.total(run.ops.embed(embedding, tokens.start)), embedding_scale)
        vectors = token_inputs(run, x) if token_inputs else None
        for layer in layers:
            x = layer(run, x, vectors)
        # The logits' factors are applied before the head where they can be, since its input is much narrower.
        x = run.scale(final_norm(run, x), shape.logit_scale / (shape.logit_cap or 1))
        logits = run.ops.linear(x, head)
        return run.scale(run.ops.activate(logits, TANH), shape.logit_cap) if shape.logit_cap else logits

    return steps
