"""A model's shape, and the pass that follows from it, written over the back end's ops. It knows no family."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

from saguaro.arrays import Floats
from saguaro.errors import OptionError
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.extras import AdapterWeights
from saguaro.models.blocks.layer import Layer, LayerStep
from saguaro.models.blocks.run import Run, Step, Value, build_norm
from saguaro.models.blocks.token_inputs import TokenInputs
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Name, Part, Projection, Weights
from saguaro.models.inventory import Inventory, Needed
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.split import UNSPLIT, Split
from saguaro.ops.rules import TANH, KvShape, Matrix, StateShape

# No model has enough heads for more ranks than this.
_MAX_RANKS = 256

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
class Architecture:
    hidden: int  # the width of the residual stream
    vocab: int
    max_positions: int
    eps: float  # of the RMS norms
    layers: tuple[Layer, ...]
    tied: bool  # the embedding is also the output head
    biased: frozenset[str] = frozenset()  # the roles that have a bias
    embedding_scale: float = 1.0
    scales_by_width: bool = False  # the embedding is also multiplied by the root of `hidden`
    token_inputs: TokenInputs | None = None
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap)

    @property
    def state_width(self) -> int:
        """The width of the hidden state that each row brings to a pass. It is 0 except in a drafting head."""
        return 0

    @cached_property
    def tensors(self) -> Mapping[Name, Needed]:
        """Every tensor that a checkpoint must hold."""
        inventory = Inventory(self.hidden, self.biased, self.tied)
        self.build(inventory)
        return inventory.tensors

    def adaptable(self, shard: Shard = WHOLE) -> Mapping[Name, tuple[Part, ...]]:
        """An adapter may change the head even where the base has tied it."""
        inventory = Inventory(self.hidden, self.biased, False, shard)
        self.build(inventory)
        return inventory.adaptable

    @property
    def parameters(self) -> int:
        return sum(needed.size for needed in self.tensors.values())

    @property
    def active_parameters(self) -> int:
        return sum(self.active_parameters_by_tensor.values())

    @property
    def active_parameters_by_tensor(self) -> dict[Name, int]:
        """The parameters that one token is multiplied by. A table that only has rows looked up does not count."""
        head = EMBEDDING if self.tied else HEAD
        return {
            name: math.prod(needed.shape) * (needed.chosen or 1)
            for name, needed in self.tensors.items()
            if needed.kind not in ("table", "lookup") or name == head
        }

    @property
    def window(self) -> int:
        """The widest sliding window of any layer, or 0 if no layer has one."""
        return max((layer.mixer.window for layer in self.layers if isinstance(layer.mixer, Attention)), default=0)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(kept, StateShape) for kept in self.caches().values())

    def caches(self, shard: Shard = WHOLE) -> dict[int, KvShape | StateShape]:
        """The shape of each layer's cache, by the layer's index. A layer that keeps nothing is left out."""
        shapes = (layer.mixer.cache(shard) for layer in self.layers)
        return {index: shape for index, shape in enumerate(shapes) if shape is not None}

    def check_ranks(self, ranks: int) -> None:
        mixers = dict.fromkeys(layer.mixer for layer in self.layers)
        for mixer in mixers:
            if not mixer.divides_among(ranks):
                sizes = [size for size in range(1, _MAX_RANKS + 1) if all(one.divides_among(size) for one in mixers)]
                possible = ", ".join(map(str, sizes))
                raise OptionError(f"{mixer} do not divide among {ranks} ranks; tensor_parallel_size can be {possible}")

    def build(self, weights: Weights, map_layers: MapLayers = map) -> Steps:
        """Asks for every weight, and returns the pass."""
        # The largest tensors go first, while there is memory for their temporary copies.
        embedding, to_logits = self.build_embedding_and_head(weights)
        first_token = weights.shard.share(self.vocab).start
        token_inputs = None
        if self.token_inputs:
            token_inputs = self.token_inputs.build_source(weights, len(self.layers))
        embedding_scale = self.embedding_factor(weights)
        layers = self.build_layers(weights, map_layers)
        final_norm = build_norm(weights, "output_norm")
        last_caching_layer = max(self.caches())

        def forward(run: Run) -> Value:
            ops = run.ops
            aux_layers = run.aux_layers
            # Rows that want no logits are needed until the last cache is written and the last state is kept.
            last_with_all_rows = (
                last_caching_layer if aux_layers.reads_cache else max([last_caching_layer, *aux_layers.layers])
            )
            aux_states: dict[int, Value] = {}

            def output_rows(x: Value) -> Value:
                return x if run.has_only_output_rows else ops.outputs(x)

            def keep_aux_state(index: int, x: Value) -> None:
                if index in aux_layers.layers:
                    aux_states[index] = output_rows(x) if aux_layers.reads_cache else x

            x = run.adapted(EMBEDDING, ops.embed(embedding, first_token), lambda table: ops.embed(table, first_token))
            x = run.scale(run.all_reduce(x), embedding_scale)
            x = run.extras.with_images(x) if run.extras else x
            token_vectors = token_inputs(run, x) if token_inputs else None
            for index, layer in enumerate(layers):
                keep_aux_state(index, x)
                x = layer(run, x, token_vectors, outputs_only=index == last_with_all_rows)
                x = run.extras.after_layer(index, x) if run.extras else x
            x = final_norm(run, x)
            keep_aux_state(len(layers), x)
            for index in aux_layers.layers:
                ops.emit(aux_states[index])
            [x] = [x] if run.has_only_output_rows else run.keep_output_rows(x)
            return to_logits(run, x)

        return Steps(forward)

    def build_layers(self, weights: Weights, map_layers: MapLayers, first: int = 0) -> list[LayerStep]:
        def build_layer(index: int) -> LayerStep:
            return self.layers[index].build(weights.of_layer(index), self.token_inputs)

        return list(map_layers(build_layer, range(first, len(self.layers))))

    def embedding_factor(self, weights: Weights) -> float:
        by_width = weights.rounded(self.hidden**0.5) if self.scales_by_width else 1
        return self.embedding_scale * by_width

    def build_embedding_and_head(self, weights: Weights) -> tuple[Matrix, Step]:
        """The embedding, and the step from the final norm's output to the logits."""
        table = Part(EMBEDDING.role, (self.vocab, self.hidden), [weights.shard.share(self.vocab)])
        [embedding] = weights.projection(table, kind="table")
        head = weights.head(table._replace(role=HEAD.role), embedding)
        return embedding, self.logits_step(head)

    def logits_step(self, head: Matrix) -> Step:
        cap, projection = self.logit_cap, Projection.of(HEAD, (head,))

        def step(run: Run, x: Value) -> Value:
            # The logits' factors are applied before the head where they can be, since its input is much narrower.
            logits = run.project(run.scale(x, self.logit_scale / (cap or 1)), projection)
            if not cap:
                return logits
            return run.scale(run.ops.activate(logits, TANH), cap)

        return step


@dataclass(frozen=True)
class Decoder:
    """Weights only. The caches are an argument, so several engines can share one decoder."""

    architecture: Architecture
    shard: Shard
    kv_dtype: str
    steps: Steps
    split: Split = UNSPLIT
    adapters: Mapping[str, AdapterWeights] = field(default_factory=dict)
