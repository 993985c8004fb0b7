"""The steps of a pass whose rows bring more than a token: an image's vectors, their own angles, or an adapter.

They are made of the ordinary ops. A row's *flags* are 0 or 1, and turn what is not meant for it to zero. That leaves
its other numbers exactly as they were, so a row gets the same bits whatever its neighbours bring.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from saguaro.kv.batch import Extras
from saguaro.models.blocks.weights import Name
from saguaro.ops.backend import Ops
from saguaro.ops.rules import Matrix

Value = Any
# From an op's input and one of its weights to its output.
Apply = Callable[[Any], Value]


class Columns:
    """Where each thing lies in a row of `Batch.states`."""

    def __init__(self, extras: Extras, hidden: int) -> None:
        self.width = 0
        self.is_text = self._take(extras.image_vectors > 0)
        self.image = self._take(extras.image_vectors * hidden)
        self.has_usual_angles = self._take(extras.angle_pairs > 0)
        self.cos_sin = self._take(2 * extras.angle_pairs)
        self.uses = {name: self._take(1) for name in extras.adapters}
        self.does_not_use = {name: self._take(1) for name in extras.adapters}

    def _take(self, count: int) -> slice:
        self.width += count
        return slice(self.width - count, self.width)


class AdaptedPart(NamedTuple):
    """What an adapter does to one tensor."""

    width: int  # of the output
    replacement: Any = None  # a whole matrix, or a norm's weight
    down: Matrix | None = None  # LoRA's A
    up: Matrix | None = None  # its B, times the scale


# By the name of a projection's first part, all its parts. An embedding, a head and a norm have one.
AdapterWeights = Mapping[Name, Sequence[AdaptedPart]]


class ExtraSteps:
    def __init__(self, ops: Ops[Value], extras: Extras, hidden: int, adapters: Mapping[str, AdapterWeights]) -> None:
        self._ops = ops
        self._extras = extras
        self._hidden = hidden
        self._adapters = {name: adapters[name] for name in extras.adapters}
        self._columns = Columns(extras, hidden)
        self._states = ops.states()
        self._taken: dict[tuple[int, int], Value] = {}

    def keep_output_rows(self) -> None:
        self._states = self._ops.outputs(self._states)
        self._taken = {}

    def with_images(self, embedded: Value) -> Value:
        if not self._extras.image_vectors:
            return embedded
        return self._ops.add(self._only(embedded, self._columns.is_text), self._image_vectors(0))

    def after_layer(self, layer: int, x: Value) -> Value:
        """Qwen3-VL adds features from the middle of its tower to the first layers' outputs."""
        return self._ops.add(x, self._image_vectors(layer + 1)) if layer + 1 < self._extras.image_vectors else x

    def with_angles(self, cos_sin: Value) -> Value:
        if not self._extras.angle_pairs:
            return cos_sin
        return self._ops.add(self._only(cos_sin, self._columns.has_usual_angles), self._take(self._columns.cos_sin))

    def adapted(self, name: Name, output: Value, apply: Apply) -> Value:
        """`output` is the base model's, and `apply` computes it again with another weight."""
        changing = {adapter: weights[name] for adapter, weights in self._adapters.items() if name in weights}
        if not changing:
            return output
        widths = [part.width for part in next(iter(changing.values()))]
        pieces, start = [], 0
        for index, width in enumerate(widths):
            piece = output if len(widths) == 1 else self._ops.columns(output, start, start + width)
            for adapter, parts in changing.items():
                piece = self._adapted_part(adapter, parts[index], piece, apply)
            pieces.append(piece)
            start += width
        return reduce(self._ops.join, pieces)

    def _adapted_part(self, adapter: str, part: AdaptedPart, output: Value, apply: Apply) -> Value:
        ops, uses = self._ops, self._columns.uses[adapter]
        if part.replacement is not None:
            others = self._only(output, self._columns.does_not_use[adapter])
            output = ops.add(others, self._only(apply(part.replacement), uses))
        if part.down is not None:
            output = ops.add(output, ops.linear(self._only(apply(part.down), uses), part.up))
        return output

    def _only(self, x: Value, flag: slice) -> Value:
        return self._ops.multiply(x, self._take(flag))

    def _image_vectors(self, index: int) -> Value:
        start = self._columns.image.start + index * self._hidden
        return self._ops.columns(self._states, start, start + self._hidden)

    def _take(self, columns: slice) -> Value:
        key = (columns.start, columns.stop)
        if key not in self._taken:
            self._taken[key] = self._ops.columns(self._states, *key)
        return self._taken[key]
