"""Times a few tiles for each product of a model, and keeps the choice on disk.

Only a tile that gives the reference tile's bits on this card may compete, so tuning never changes the text.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import torch
import triton
import triton.testing
from triton.runtime.errors import OutOfResources

from saguaro import storage
from saguaro.ops.cuda import product
from saguaro.ops.cuda.card import Card
from saguaro.ops.cuda.launcher import Launcher
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.tiles import ROW_CLASSES, Shape, Tile, Tiling, candidates, reference_tile, shared_bytes
from saguaro.progress import progress

# No trial starts after this. Most of the time goes into compiling, and one tile takes a few seconds at most.
BUDGET_S = 45.0
# Raise it when product.py changes, so that the tiles are tried again.
_VERSION = 2


class Choice(msgspec.Struct):
    version: int
    tile: Tile


@dataclass
class Contest:
    """Among the tiles for one shape and one class of rows."""

    shape: Shape
    rows: int
    matrix: CudaMatrix
    tiles: list[Tile]
    path: Path
    times: dict[Tile, float] = field(default_factory=dict)  # infinite for a tile that may not compete

    def winner(self) -> Tile:
        allowed = [tile for tile, seconds in self.times.items() if seconds < math.inf]
        return min(allowed, key=self.times.__getitem__, default=reference_tile(self.shape))


def tune(launcher: Launcher, tiling: Tiling, card: Card) -> None:
    """Chooses tiles for the products that the tiling has seen."""
    contests = []
    for rows in ROW_CLASSES:
        for shape, matrix in tiling.examples.items():
            tiles = [tile for tile in candidates(shape, rows) if shared_bytes(tile, shape) <= card.shared_bytes]
            path = storage.cache_path("tiles", _VERSION, card, shape, rows, tiles)
            if (stored := _stored(path)) in [*tiles, reference_tile(shape)]:
                tiling.chosen[shape, rows] = stored
            else:
                contests.append(Contest(shape, rows, matrix, tiles, path))
    if not contests:
        return

    # Every contest's likeliest tile goes first, so the budget cuts off only the unlikely ones.
    trials = [(contest, tile) for contest in contests for tile in contest.tiles]
    trials.sort(key=lambda trial: trial[0].tiles.index(trial[1]))
    deadline = time.monotonic() + BUDGET_S
    with progress(f"Tuning the kernels for the {card.name}", len(trials)) as advance:
        for contest, tile in trials:
            if time.monotonic() < deadline:
                contest.times[tile] = _trial_seconds(launcher, contest, tile)
            advance(1)
    for contest in contests:
        tiling.chosen[contest.shape, contest.rows] = contest.winner()
        if contest.times:
            storage.keep(contest.path, msgspec.json.encode(Choice(_VERSION, contest.winner())))


def _stored(path: Path) -> Tile | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Choice).tile
    return None


def _trial_seconds(launcher: Launcher, contest: Contest, tile: Tile) -> float:
    shape, device = contest.shape, contest.matrix.arrays.weights.device
    noise = torch.Generator(device).manual_seed(0)
    x = torch.randn(contest.rows, shape.inputs, generator=noise, dtype=shape.dtype, device=device)
    multiply = partial(product.multiply, launcher, x, contest.matrix, shape.curve)
    try:
        if not torch.equal(multiply(tile), multiply(reference_tile(shape))):
            return math.inf
    except OutOfResources:
        return math.inf
    return seconds(partial(multiply, tile))


def seconds(work: Callable[[], object]) -> float:
    """Triton's timer empties the card's L2 before each run, as the other layers' weights would."""
    milliseconds: float = triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median")
    return milliseconds / 1000
