"""The one decoder, written over the back end's ops. It knows blocks, and no family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from saguaro.arrays import Floats
from saguaro.models.blocks.layer import LayerStep
from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Part, Weights
from saguaro.models.shard import Shard
from saguaro.ops.rules import TANH, Matrix

if TYPE_CHECKING:
    from saguaro.models.architecture import Architecture

Built = TypeVar("Built")


class MapLayers(Protocol):
    """Builds the layers with these indices: the built-in `map`, or that of a thread pool."""

    def __call__(self, build: Callable[[int], Built], indices: Iterable[int], /) -> Iterable[Built]: ...


class Steps(NamedTuple):
    """A model's arithmetic, with its weights."""

    forward: Callable[[Run], Value]  # the logits of the rows that want them, for this shard's tokens
    # Only the drafting heads in models/heads have these two.
    read_states: Callable[[Run], Value] | None = None  # a second pass, which takes in the target's hidden states
    tables: Mapping[str, Floats] = {}  # by role, the tensors that are looked up outside a pass


@dataclass(frozen=True)
class Decoder:
    """Weights only. The caches are an argument, so several engines can share one decoder."""

    architecture: "Architecture"
    shard: Shard
    kv_dtype: str
    steps: Steps


def build(architecture: "Architecture", weights: Weights, map_layers: MapLayers) -> Steps:
    # The largest tensors go first, while their temporary copies have room.
    embedding, to_logits = build_embedding_and_head(architecture, weights)
    first_token = weights.shard.share(architecture.vocab).start
    token_inputs = None
    if architecture.token_inputs:
        token_inputs = architecture.token_inputs.build_source(weights, len(architecture.layers))
    embedding_scale = embedding_scale_of(architecture, weights)
    layers = build_layers(architecture, weights, map_layers)
    final_norm = build_norm(weights, "output_norm")
    last_caching_layer = max(architecture.caches())

    def forward(run: Run) -> Value:
        ops = run.ops
        aux_layers = run.aux_layers
        # Rows that want no logits are needed until the last cache is written, and until the last tap is passed.
        last_with_all_rows = (
            last_caching_layer if aux_layers.reads_cache else max([last_caching_layer, *aux_layers.layers])
        )
        aux_states: dict[int, Value] = {}

        def output_rows(x: Value) -> Value:
            return x if run.has_only_output_rows else ops.outputs(x)

        def tap(index: int, x: Value) -> None:
            if index in aux_layers.layers:
                aux_states[index] = output_rows(x) if aux_layers.reads_cache else x

        x = run.scale(run.all_reduce(ops.embed(embedding, first_token)), embedding_scale)
        token_vectors = token_inputs(run, x) if token_inputs else None
        for index, layer in enumerate(layers):
            tap(index, x)
            x = layer(run, x, token_vectors, outputs_only=index == last_with_all_rows)
        x = final_norm(run, x)
        tap(len(layers), x)
        for index in aux_layers.layers:
            ops.emit(aux_states[index])
        return to_logits(run, output_rows(x))

    return Steps(forward)


def build_layers(
    architecture: "Architecture", weights: Weights, map_layers: MapLayers, first: int = 0
) -> list[LayerStep]:
    def build_layer(index: int) -> LayerStep:
        return architecture.layers[index].build(weights.of_layer(index), architecture.token_inputs)

    return list(map_layers(build_layer, range(first, len(architecture.layers))))


def embedding_scale_of(architecture: "Architecture", weights: Weights) -> float:
    by_width = weights.rounded(architecture.hidden**0.5) if architecture.scales_by_width else 1
    return architecture.embedding_scale * by_width


def build_embedding_and_head(architecture: "Architecture", weights: Weights) -> tuple[Matrix, Step]:
    """The embedding, and the step from the final norm's output to the logits."""
    table = Part(EMBEDDING.role, (architecture.vocab, architecture.hidden), [weights.shard.share(architecture.vocab)])
    [embedding] = weights.projection(table, kind="table")
    head = weights.head(table._replace(role=HEAD.role), embedding)
    return embedding, logits_step(architecture, head)


def logits_step(architecture: "Architecture", head: Matrix) -> Step:
    cap = architecture.logit_cap

    def step(run: Run, x: Value) -> Value:
        # The logits' factors are applied before the head where they can be, since its input is much narrower.
        logits = run.ops.linear(run.scale(x, architecture.logit_scale / (cap or 1)), head)
        if not cap:
            return logits
        return run.scale(run.ops.activate(logits, TANH), cap)

    return step
