"""What all heads have in common, and the checks that one was made for the target at hand."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from saguaro.errors import ModelError
from saguaro.json_types import Json
from saguaro.models.architecture import Architecture
from saguaro.models.aux_states import AuxLayers
from saguaro.models.blocks.weights import Name
from saguaro.models.naming import Naming


@dataclass(frozen=True, kw_only=True)
class Head(Architecture):
    """A draft that reads the target's hidden states. Its `vocab` is the target's, whatever tokens it can draft."""

    aux_layers: AuxLayers
    target_hidden: int

    @classmethod
    def of(cls, body: Architecture, target: Architecture, **changes: Any) -> Self:
        """Makes a head of `body`, which describes its layers as if they were a whole model's."""
        shared = {field.name: getattr(body, field.name) for field in fields(Architecture)}
        # A head's config names the length that it was trained on. Past that it may guess worse, but it can go on.
        from_target: dict[str, Any] = {"max_positions": target.max_positions, "target_hidden": target.hidden}
        return cls(**shared | from_target | changes)

    @property
    def aux_width(self) -> int:
        return self.aux_layers.width(self.target_hidden)


class Description(NamedTuple):
    """A head, and where its files keep each tensor. An embedding or output matrix that they lack is the target's."""

    head: Head
    names: Naming
    prefix: Callable[[Name], str]
    spare: tuple[str, ...] | None = None  # parts of the names of other tensors that its files may hold; None for any


def require_equal(what: str, in_head: object, in_target: object) -> None:
    if in_head != in_target:
        raise ModelError(f"it was made for another target: its {what} is {in_head}, and this target's is {in_target}")


def checked_aux_layers(layers: Json, target: Architecture) -> AuxLayers:
    if not isinstance(layers, Collection) or not layers or not all(type(layer) is int for layer in layers):
        raise ModelError(f"the layers that it reads must be a list of numbers, not {layers!r}")
    for layer in layers:
        if not 0 <= layer <= len(target.layers):
            raise ModelError(
                f"it was made for another target: it reads the input of layer {layer}, "
                f"and this target has {len(target.layers)} layers"
            )
    return AuxLayers(tuple(layers))


def in_layers(name: Name) -> str:
    return "" if name.layer is None else f"layers.{name.layer}."
