"""A model's shape, as data for the one decoder, and what follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from saguaro.errors import OptionError
from saguaro.models import decoder
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.layer import Layer
from saguaro.models.blocks.token_inputs import TokenInputs
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Name, Weights
from saguaro.models.inventory import Inventory, Needed
from saguaro.models.shard import WHOLE, Shard
from saguaro.ops.rules import KvShape, StateShape

# No model has enough heads for more ranks than this.
_MAX_RANKS = 256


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

    def build(self, weights: Weights, map_layers: decoder.MapLayers = map) -> decoder.Steps:
        """Asks for every weight, and returns the pass."""
        return decoder.build(self, weights, map_layers)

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

    @property
    def parameters(self) -> int:
        return sum(needed.size for needed in self.tensors.values())

    @property
    def active_parameters(self) -> int:
        """The parameters that one token is multiplied by. A table that only has rows looked up does not count."""
        head = EMBEDDING if self.tied else HEAD
        return sum(
            math.prod(needed.shape) * (needed.chosen or 1)
            for name, needed in self.tensors.items()
            if needed.kind not in ("table", "lookup") or name == head
        )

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
