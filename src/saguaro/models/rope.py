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


_TYPES: dict[str, Callable[[torch.Tensor, Mapping[str, Any]], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
}


def read_rope(config: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    settings = {
        "rope_theta": config.get("rope_theta") or 10000.0,
        "original_max_position_embeddings": max_positions,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in _TYPES:
        raise ModelError(f"rope type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    if settings["partial_rotary_factor"] != 1:
        raise ModelError("a partial_rotary_factor other than 1 is not supported")
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return _TYPES[kind](1.0 / settings["rope_theta"] ** exponents, settings)
