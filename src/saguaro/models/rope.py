"""Rotary position frequencies, from the settings of a transformers v4 or v5 config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from saguaro.errors import ModelError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of dimensions
    scale: float = 1.0  # multiplies cos and sin
    reach: int = 0  # the context that the scaling is meant for, where it says


def _plain(frequencies: torch.Tensor, settings: Mapping[str, Any]) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(frequencies: torch.Tensor, settings: Mapping[str, Any]) -> Rope:
    return _plain(frequencies / settings["factor"], settings)


def _llama3(frequencies: torch.Tensor, settings: Mapping[str, Any]) -> Rope:
    """Slows the waves that turn only a few times in the original context."""
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return _plain(frequencies * (kept + (1 - kept) / settings["factor"]), settings)


def _yarn(frequencies: torch.Tensor, settings: Mapping[str, Any]) -> Rope:
    """Peng et al., arXiv 2309.00071. Like Llama 3's, but it ramps over the dimensions, and sharpens attention."""
    original, pairs = settings["original_max_position_embeddings"], len(frequencies)
    factor = settings.get("factor") or settings["max_position_embeddings"] / original
    turns = (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    low, high = (pairs * math.log(original / (2 * math.pi * count), settings["rope_theta"]) for count in turns)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)

    def sharpness(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    own, overall = settings.get("mscale"), settings.get("mscale_all_dim")
    scale = settings.get("attention_factor") or (
        sharpness(own) / sharpness(overall) if own and overall else sharpness(1)
    )
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), scale, int(factor * original))


_TYPES: dict[str, Callable[[torch.Tensor, Mapping[str, Any]], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _plain,  # it sets in only past max_position_embeddings
}


def read_rope(config: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {
        "rope_theta": config.get("rope_theta") or 10000.0,
        "original_max_position_embeddings": max_positions,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        "max_position_embeddings": max_positions,
        **given.get("full_attention", given),  # v5 may give settings for each type of layer
    }
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in _TYPES:
        raise ModelError(f"rope type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    if settings["partial_rotary_factor"] != 1:
        raise ModelError("a partial_rotary_factor other than 1 is not supported")
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return _TYPES[kind](1.0 / settings["rope_theta"] ** exponents, settings)
