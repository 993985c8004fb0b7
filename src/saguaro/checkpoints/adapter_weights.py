"""Gives a back end an adapter's weights. They are small, so they are converted at each start."""

from typing import TYPE_CHECKING

import numpy as np

from saguaro.checkpoints.adapter import Adapter
from saguaro.checkpoints.entries import whole_tensor
from saguaro.errors import ModelError
from saguaro.models.blocks.extras import AdaptedPart, AdapterWeights
from saguaro.models.blocks.weights import EMBEDDING, Name, Part
from saguaro.models.shard import Shard
from saguaro.models.split import Split
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Matrix

if TYPE_CHECKING:
    from torch import Tensor


def load_adapter(
    adapter: Adapter, shard: Shard, split: Split, backend: ModelBackend, host: ModelBackend, halves: bool
) -> AdapterWeights:
    """With `halves`, as beside a quantised base, float32 matrices are kept as float16."""
    weights = {}
    for first, parts in adapter.architecture.adaptable(shard).items():
        names = [Name(part.role, first.layer) for part in parts]
        if any(name in adapter.changes for name in names):
            is_on_host = split.has_on_host(first.role, first.layer, False, adapter.architecture.tied)
            own = host if is_on_host else backend
            weights[first] = [_part(adapter, *pair, own, halves) for pair in zip(names, parts, strict=True)]
    return weights


def _part(adapter: Adapter, name: Name, part: Part, backend: ModelBackend, halves: bool) -> AdaptedPart:
    import torch

    def matrix(values: "Tensor") -> Matrix:
        kept = values.half() if halves and values.dtype == torch.float32 else values
        # Times a flag of zero, these would spoil the rows of other requests too.
        if not kept.isfinite().all():
            raise ModelError(f"the adapter {adapter.name} holds numbers that are infinite or NaN")
        return backend.matrix(kept.contiguous())

    adapted = AdaptedPart(part.height)
    if (change := adapter.changes.get(name)) is None:
        return adapted
    rows = adapter.index.stored_rows(name, part.rows)
    columns = np.concatenate(part.columns) if part.columns else slice(None)
    if change.replacement and len(part.shape) == 1:
        numbers = whole_tensor(change.replacement).float().numpy()
        convert = adapter.index.expected(name).stored.convert
        return adapted._replace(replacement=backend.vector(convert(numbers) if convert else numbers))
    if change.replacement:
        adapted = adapted._replace(replacement=matrix(whole_tensor(change.replacement)[rows][:, columns]))
    if change.down and change.up:
        down, up = whole_tensor(change.down), whole_tensor(change.up).float() * change.scale
        if name == EMBEDDING:
            down = (down.T if change.is_down_transposed else down)[rows]
        else:
            down, up = down[:, columns], up[rows]
        adapted = adapted._replace(down=matrix(down), up=matrix(up))
    return adapted
