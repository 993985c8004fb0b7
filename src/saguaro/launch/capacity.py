"""Fits the weights, the KV cache and the context into memory, before anything is loaded."""

from collections import Counter
from dataclasses import dataclass

from saguaro.config import Settings
from saguaro.errors import CapacityError, OptionError
from saguaro.kv.pages import PAGE_SIZE, PagePool

DEFAULT_MAX_SEQUENCES = 32
# The share of the memory left after the weights that the KV caches may grow into.
KV_SHARE = 0.5
# Finished sequences leave about this much KV behind for later prompts to reuse.
IDLE_PREFIX_BYTES = 256 << 20


@dataclass(frozen=True)
class Footprint:
    name: str
    device: str
    weight_bytes: int
    kv_bytes_per_token: int


@dataclass(frozen=True)
class Capacity:
    max_length: int
    max_sequences: int
    kv_tokens: int
    idle_tokens: int | None  # None turns prefix caching off


def make_pool(tokens: int, idle_tokens: int | None) -> PagePool:
    return PagePool(-(-tokens // PAGE_SIZE), PAGE_SIZE, None if idle_tokens is None else idle_tokens // PAGE_SIZE)


def fit(settings: Settings, max_positions: int, models: list[Footprint], free_bytes: dict[str, int]) -> Capacity:
    if (settings.max_model_len or 0) > max_positions:
        raise OptionError(f"max_model_len is {settings.max_model_len}, but the model has {max_positions} positions")
    weights: Counter[str] = Counter()
    per_token: Counter[str] = Counter()
    for model in models:
        weights[model.device] += model.weight_bytes
        per_token[model.device] += model.kv_bytes_per_token
        if weights[model.device] + PAGE_SIZE * per_token[model.device] > free_bytes[model.device]:
            raise CapacityError(
                f"{model.name} is too large for the memory: the weights need {weights[model.device] / 1e9:.1f} GB "
                f"on {model.device}, and {free_bytes[model.device] / 1e9:.1f} GB are free; "
                "try quantization or a smaller model"
            )
    most = min((free_bytes[device] - weights[device]) // per_token[device] for device in weights)
    for name in ("kv_cache_tokens", "max_model_len"):
        if (getattr(settings, name) or 0) > most:
            raise CapacityError(
                f"{name} is {getattr(settings, name)}, but the free memory holds the KV of {most} tokens"
            )

    max_sequences = settings.max_num_seqs or DEFAULT_MAX_SEQUENCES
    length = settings.max_model_len or max_positions
    affordable = max(int(most * KV_SHARE), settings.max_model_len or PAGE_SIZE)
    kv_tokens = settings.kv_cache_tokens or min(affordable, max_sequences * (length + PAGE_SIZE))
    idle_tokens = IDLE_PREFIX_BYTES // per_token.total() if settings.enable_prefix_caching else None
    return Capacity(min(length, kv_tokens), max_sequences, kv_tokens, idle_tokens)
