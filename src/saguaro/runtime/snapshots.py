"""Copies parts of a runner's caches out as arrays of bytes, and back in. The bytes are in the back end's own layout."""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Bytes
from saguaro.kv.pages import ResumePoint
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Cache
from saguaro.runtime.runner import Runner


def read_pages(runner: Runner, pages: Sequence[int]) -> list[Bytes]:
    """An array of [page, byte] for each layer that keeps every position, and one for any states that a head reads."""
    arrays = [backend.read_units(cache, pages) for backend, cache in runner.caches.of_kind("full")]
    if runner.kept_states:
        [halves] = runner.kept_states.read([_slots(runner, pages)])
        arrays.append(np.frombuffer(bytes(halves), np.uint8).reshape(len(pages), -1))
    return arrays


def write_pages(runner: Runner, pages: Sequence[int], arrays: Sequence[Bytes]) -> None:
    for (backend, cache), array in zip(runner.caches.of_kind("full"), arrays, strict=False):
        backend.write_units(cache, pages, array)
    if runner.kept_states:
        runner.kept_states.restore(_slots(runner, pages), arrays[-1].tobytes())


def read_resume_point(runner: Runner, point: ResumePoint) -> list[Bytes]:
    """An array for each windowed or recurrent layer."""
    return [backend.read_units(cache, units) for backend, cache, units in _places(runner, point)]


def write_resume_point(runner: Runner, point: ResumePoint, arrays: Sequence[Bytes]) -> None:
    for (backend, cache, units), array in zip(_places(runner, point), arrays, strict=True):
        backend.write_units(cache, units, array)


def _places(runner: Runner, point: ResumePoint) -> list[tuple[ModelBackend, Cache, Sequence[int]]]:
    places = [(backend, cache, point.recent_pages) for backend, cache in runner.caches.of_kind("windowed")]
    if point.state is not None:
        places += [(backend, cache, [point.state]) for backend, cache in runner.caches.of_kind("recurrent")]
    return places


def _slots(runner: Runner, pages: Sequence[int]) -> list[int]:
    size = runner.pool.page_size
    return [page * size + within for page in pages for within in range(size)]
