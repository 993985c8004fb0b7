"""Per-layer embeddings: a second table gives each token a small vector for every layer."""

from collections.abc import Callable
from dataclasses import dataclass

from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.weights import Part, Weights
from saguaro.ops.rules import Activation


@dataclass(frozen=True)
class TokenInputs:
    size: int  # for each layer
    vocab: int
    activation: Activation

    def build_source(self, weights: Weights, layers: int) -> Step:
        """The step that takes the main embedding, and gives every layer's vector side by side."""
        width = layers * self.size
        own = weights.shard.share(self.vocab)
        [table] = weights.projection(Part("per_layer_token_embd", (self.vocab, width), [own]), kind="table")
        projection = weights.projection(Part("per_layer_model_proj", (width, weights.hidden)))
        norm = build_norm(weights, "per_layer_proj_norm", self.size)
        table_scale = weights.rounded(self.size**0.5)
        projection_scale = weights.hidden**-0.5

        def step(run: Run, x: Value) -> Value:
            looked_up = run.scale(run.all_reduce(run.ops.embed(table, own.start)), table_scale)
            projected = norm(run, run.scale(run.project(x, projection), projection_scale))
            return run.scale(run.ops.add(projected, looked_up), 0.5**0.5)

        return step

    def build_use(self, weights: Weights) -> Callable[[Run, Value, Value], Value]:
        """What one layer adds to the residual stream, from that stream and the source's output."""
        assert weights.layer is not None
        start = weights.layer * self.size
        gate = weights.projection(Part("inp_gate", (self.size, weights.hidden)))
        out = weights.projection(Part("proj", (weights.hidden, self.size)))
        norm = build_norm(weights, "post_norm")

        def step(run: Run, x: Value, vectors: Value) -> Value:
            own = run.remaining_rows(run.ops.columns(vectors, start, start + self.size))
            gated = run.ops.multiply(run.ops.activate(run.project(x, gate), self.activation), own)
            return norm(run, run.project(gated, out))

        return step
