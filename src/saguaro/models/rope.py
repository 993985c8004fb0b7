"""Rotary position frequencies, from the settings of a transformers v4 or v5 config.

They are worked out in float32, as in transformers, because far into a context even their last bit changes an angle.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from saguaro.arrays import Floats
from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonMapping, JsonObject
from saguaro.models.config import Config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of dimensions that turns
    scale: float = 1.0  # multiplies cos and sin
    reach: int = 0  # the context length that the scaling is meant for; 0 if it does not say

    @staticmethod
    def none(head_dim: int) -> "Rope":
        """For a layer without positions: no pair turns."""
        return Rope((0.0,) * (head_dim // 2))


def _plain(frequencies: Floats, settings: JsonMapping) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(frequencies: Floats, settings: JsonMapping) -> Rope:
    return _plain(frequencies / settings["factor"], settings)


def _proportional(frequencies: Floats, settings: JsonMapping) -> Rope:
    """The pairs are those of the whole head, but only the fastest turn."""
    turning = int(settings["partial_rotary_factor"] * len(frequencies))
    turns = np.arange(len(frequencies)) < turning
    return _plain(np.where(turns, frequencies, np.float32(0)) / settings.get("factor", 1), settings)


def _llama3(frequencies: Floats, settings: JsonMapping) -> Rope:
    """Slows the waves that turn only a few times in the original context."""
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clip(0, 1)
    return _plain(frequencies * (kept + (1 - kept) / settings["factor"]), settings)


def _yarn(frequencies: Floats, settings: JsonMapping) -> Rope:
    """Peng et al., arXiv 2309.00071. Like Llama 3's, but it ramps over the dimensions, and sharpens attention."""
    original = settings["original_max_position_embeddings"]
    pairs = len(frequencies)
    factor = settings.get("factor") or settings["max_position_embeddings"] / original
    turns = (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    low, high = (pairs * math.log(original / (2 * math.pi * count), settings["rope_theta"]) for count in turns)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001)).clip(0, 1)
    scaled = frequencies * (1 - slowed + slowed / factor)
    return Rope(tuple(scaled.tolist()), _yarn_attention_factor(factor, settings), reach=int(factor * original))


def _yarn_attention_factor(factor: float, settings: JsonMapping) -> float:
    def sharpness(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    given: float | None = settings.get("attention_factor")
    if given:
        return given
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return sharpness(settings["mscale"]) / sharpness(settings["mscale_all_dim"])
    return sharpness(1)


_TYPES: dict[str, Callable[[Floats, JsonMapping], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _plain,  # it sets in only past max_position_embeddings
}


def rope_settings(config: Config, layer_type: str = "full_attention") -> JsonObject:
    """Gathers rope's settings from wherever v4 or v5 keeps them. v5 may give them for each type of layer."""
    scaling = config.get("rope_scaling")
    parameters = config.get("rope_parameters")
    given: Json = scaling or parameters or {}
    max_positions = config.size("max_position_embeddings")
    return {
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": config.get("original_max_position_embeddings", max_positions),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "max_position_embeddings": max_positions,
        **given.get(layer_type, given),
    }


def make_rope(settings: JsonMapping, head_dim: int, may_be_partial: bool = False) -> Rope:
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in _TYPES:
        raise ModelError(f"rope type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    if kind == "default" and (settings.get("factor") or 1) != 1:
        logger.warning("The config gives rope a factor but no type, so it is not scaled, as in transformers.")
    turning = head_dim if kind == "proportional" else int(head_dim * settings["partial_rotary_factor"])
    if turning != head_dim and not (may_be_partial and 0 < turning < head_dim and turning % 2 == 0):
        raise ModelError(f"a partial_rotary_factor of {settings['partial_rotary_factor']} is not supported here")
    exponents = np.arange(0, turning, 2, dtype=np.float32) / np.float32(turning)
    with np.errstate(all="raise", under="ignore"):
        frequencies = np.reciprocal((float(settings["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32))
        # GGUF stores some kinds of scaling as a divisor for each pair.
        frequencies /= np.asarray(settings.get("divisors", 1), np.float32)
        return _TYPES[kind](frequencies, settings)
