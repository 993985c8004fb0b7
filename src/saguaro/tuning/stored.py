"""Keeps the probe's timings for the next start, for as long as nothing speaks against them.

A busy machine gives timings that are too slow, and those may choose the wrong mode. So they are taken again if other
programs were using the cores then and have since stopped, or if the engine's rounds turn out much faster.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from statistics import median

import msgspec
import psutil

from saguaro.rounds import Round
from saguaro.storage import cache_path, keep
from saguaro.theory.curves import Curve
from saguaro.tuning.probe import Timing

logger = logging.getLogger(__name__)

# Raise it when the kernels' speed changes enough to change a choice.
VERSION = 5
# The machine counts as busy while other programs use this many cores.
_BUSY_CORES = 0.5
_LOAD_SAMPLE_S = 0.1
# Timings are contradicted if they are this many times slower than the median of that many rounds.
_TOO_SLOW = 1.5
COMPARED_ROUNDS = 12


class _Stored(msgspec.Struct):
    version: int
    timing: Timing
    other_cores: float  # that other programs used meanwhile


class LoadMeter:
    """Measures the processor time of all other processes, from its creation on."""

    def __init__(self) -> None:
        self._start_s = time.perf_counter()
        self._others_s = _others_cpu_s()

    def other_cores(self) -> float:
        return (_others_cpu_s() - self._others_s) / max(_LOAD_SAMPLE_S, time.perf_counter() - self._start_s)


def _others_cpu_s() -> float:
    times = psutil.cpu_times()
    stolen_s = getattr(times, "steal", 0.0)  # by other virtual machines; only Linux tells
    return times.user + times.nice + times.system + stolen_s - time.process_time()


def remembered(key: object, measure: Callable[[], Timing]) -> Timing:
    stored = _read(key)
    max_cores = float("inf")
    if stored is not None:
        if stored.other_cores < _BUSY_CORES:
            return stored.timing
        # The target's other ranks look like other programs. This keeps them from causing a probe at every start.
        max_cores = _other_cores_now()
        if max_cores > stored.other_cores / 2:
            return stored.timing
    meter = LoadMeter()
    timing = measure()
    keep(cache_path("probes", key), msgspec.json.encode(_Stored(VERSION, timing, min(max_cores, meter.other_cores()))))
    return timing


def _read(key: object) -> _Stored | None:
    try:
        stored = msgspec.json.decode(cache_path("probes", key).read_bytes(), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    curves = (stored.timing.verify_s, stored.timing.draft_s)
    is_usable = stored.version == VERSION and all(curve and min(curve.values()) > 0 for curve in curves)
    return stored if is_usable else None


def _other_cores_now() -> float:
    meter = LoadMeter()
    time.sleep(_LOAD_SAMPLE_S)
    return meter.other_cores()


class TimingCheck:
    """Observes the engine's rounds, and removes the stored timings under `keys` if the rounds contradict them."""

    def __init__(self, verify_s: Curve, keys: Sequence[object]) -> None:
        self._verify_s = verify_s
        self._keys = keys
        self._ratios: list[float] = []

    def observe(self, round: Round) -> None:
        if not self._keys or not round.only_decoded:
            return
        self._ratios.append(float(self._verify_s(round.rows)) / round.verify_s)
        if len(self._ratios) < COMPARED_ROUNDS:
            return
        if median(self._ratios) > _TOO_SLOW:
            logger.info("This machine is faster than when it was timed. The next start will time it again.")
            for key in self._keys:
                with contextlib.suppress(OSError):
                    cache_path("probes", key).unlink()
            self._keys = ()
        self._ratios.clear()
