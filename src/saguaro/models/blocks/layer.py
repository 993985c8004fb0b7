"""A layer: a mixer and a feed-forward block, each added to the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from saguaro.models.blocks.run import MixerSteps, Run, Step, Value, build_norm, unchanged
from saguaro.models.blocks.token_inputs import TokenInputs
from saguaro.models.blocks.weights import Weights
from saguaro.models.shard import Shard
from saguaro.ops.rules import KvShape, StateShape


class Mixer(Protocol):
    """The part of a layer in which a token sees earlier ones: attention, a delta net or a convolution.

    Its `str` names what is divided among the ranks, for the error that says when it cannot be.
    """

    def divides_among(self, ranks: int) -> bool: ...

    def cache(self, shard: Shard) -> KvShape | StateShape | None:
        """What one rank keeps of the earlier tokens; None if the mixer reads another layer's cache."""

    def build(self, weights: Weights) -> MixerSteps: ...


class FeedForward(Protocol):
    def build(self, weights: Weights) -> Step: ...


class LayerStep(Protocol):
    def __call__(self, run: Run, x: Value, token_vectors: Value = None, outputs_only: bool = False) -> Value:
        """From the residual stream, and the token inputs if the model has any, to the next residual stream.

        With `outputs_only`, the rows that want no logits are dropped once the mixer has cached them.
        """


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    has_post_norms: bool = False  # on what each block adds
    residual_scale: float = 1.0  # of what each block adds
    has_output_scale: bool = False  # a learned factor on the whole stream

    def build(self, weights: Weights, token_inputs: TokenInputs | None = None) -> LayerStep:
        before_mixer = build_norm(weights, "attn_norm")
        mix, out = self.mixer.build(weights)
        feed_forward = self.feed_forward.build(weights)
        after_mixer = build_norm(weights, "post_attention_norm") if self.has_post_norms else unchanged
        after_feed_forward = build_norm(weights, "post_ffw_norm") if self.has_post_norms else unchanged
        use_token_inputs = token_inputs.build_use(weights) if token_inputs else None
        output_scale = weights.scalar("layer_output_scale") if self.has_output_scale else 1.0

        def step(run: Run, x: Value, token_vectors: Value = None, outputs_only: bool = False) -> Value:
            ops = run.ops
            mixed = mix(run, before_mixer(run, x))
            if outputs_only:
                x, mixed = run.keep_output_rows(x, mixed)
            added = after_mixer(run, run.all_reduce(run.project(mixed, out)))
            x = ops.add(x, run.scale(added, self.residual_scale))
            added = after_feed_forward(run, feed_forward(run, x))
            x = ops.add(x, run.scale(added, self.residual_scale))
            if use_token_inputs:
                x = ops.add(x, use_token_inputs(run, x, token_vectors))
            return run.scale(x, output_scale)

        return step
