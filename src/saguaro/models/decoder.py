"""The one decoder, written over the back end's ops. It knows blocks, and no family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from saguaro.arrays import Floats
from saguaro.models.blocks.layer import LayerStep
from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Part, Weights
from saguaro.models.shard import Shard
from saguaro.ops.rules import TANH, Matrix

if TYPE_CHECKING:
    from saguaro.models.architecture import Architecture

# A `map`, which may build the layers in parallel.
Each = Callable[..., Iterable[Any]]


class Steps(NamedTuple):
    """A model's arithmetic, with its weights."""

    forward: Callable[[Run], Value]  # the logits of the rows that want them, for this shard's tokens
    # The rest is for heads; see models/heads.
    read: Callable[[Run], Value] | None = None  # takes the target's states in
    tables: Mapping[str, Floats] = {}  # by role, those that are looked up outside a pass


@dataclass(frozen=True)
class Decoder:
    """Weights only. The caches are an argument, so several engines can share one decoder."""

    architecture: "Architecture"
    shard: Shard
    kv_dtype: str
    steps: Steps


def build(shape: "Architecture", weights: Weights, each: Each) -> Steps:
    # The largest tensors go first, while their temporary copies have room.
    embedding, to_logits = build_ends(shape, weights)
    first_token = weights.shard.share(shape.vocab).start
    token_inputs = shape.token_inputs.build_source(weights, len(shape.layers)) if shape.token_inputs else None
    embedding_scale = shape.embedding_scale * (weights.rounded(shape.hidden**0.5) if shape.scales_by_width else 1)
    layers = build_layers(shape, weights, each)
    final_norm = build_norm(weights, "output_norm")
    last_writer = max(shape.caches())

    def forward(run: Run) -> Value:
        ops, taps = run.ops, run.taps
        # Rows that want no logits are needed until the last cache is written, and until the last tap is passed.
        narrows_in = last_writer if taps.reads_cache else max([last_writer, *taps.layers])
        tapped: dict[int, Value] = {}

        def tap(index: int, x: Value) -> None:
            if index in taps.layers:
                tapped[index] = ops.outputs(x) if taps.reads_cache and not run.is_narrow else x

        x = run.scale(run.total(ops.embed(embedding, first_token)), embedding_scale)
        vectors = token_inputs(run, x) if token_inputs else None
        for index, layer in enumerate(layers):
            tap(index, x)
            x = layer(run, x, vectors, narrows=index == narrows_in)
        x = final_norm(run, x)
        tap(len(layers), x)
        for index in taps.layers:
            ops.emit(tapped[index])
        return to_logits(run, x if run.is_narrow else ops.outputs(x))

    return Steps(forward)


def build_layers(shape: "Architecture", weights: Weights, each: Each, first: int = 0) -> list[LayerStep]:
    def build_layer(index: int) -> LayerStep:
        return shape.layers[index].build(weights.of_layer(index), shape.token_inputs)

    return list(each(build_layer, range(first, len(shape.layers))))


def build_ends(shape: "Architecture", weights: Weights) -> tuple[Matrix, Step]:
    """The embedding, and the step from the final norm's output to the logits."""
    table = Part(EMBEDDING.role, (shape.vocab, shape.hidden), [weights.shard.share(shape.vocab)])
    [embedding] = weights.projection(table, kind="table")
    return embedding, logits_step(shape, weights.head(table._replace(role=HEAD.role), embedding))


def logits_step(shape: "Architecture", head: Matrix) -> Step:
    def step(run: Run, x: Value) -> Value:
        # The logits' factors are applied before the head where they can be, since its input is much narrower.
        logits = run.ops.linear(run.scale(x, shape.logit_scale / (shape.logit_cap or 1)), head)
        return run.scale(run.ops.activate(logits, TANH), shape.logit_cap) if shape.logit_cap else logits

    return step
