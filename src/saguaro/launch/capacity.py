"""Fits the weights, the KV cache and the context into memory, before anything is loaded."""

from collections import Counter
from dataclasses import dataclass

import torch

from saguaro.config import Settings
from saguaro.errors import CapacityError, OptionError
from saguaro.kv.pages import PAGE_SIZE, PagePool
from saguaro.machine.hardware import available_memory_bytes
from saguaro.machine.placement import is_gpu

DEFAULT_MAX_SEQUENCES = 32
# The share of the host's memory left after the weights that the KV caches may grow into.
KV_SHARE = 0.5
# Finished sequences leave about this much KV behind for later prompts to reuse.
IDLE_PREFIX_BYTES = 256 << 20
# Kept free on a GPU for activations, logits and graphs.
GPU_WORKSPACE_BYTES = 2 << 30
# Rows in a pass. The products gain nothing from more, and sequences that decode would wait longer.
CPU_ROWS, GPU_ROWS = 256, 2048


@dataclass(frozen=True)
class Footprint:
    name: str
    device: str
    weight_bytes: int
    kv_bytes_per_token: int
    branch_tokens: int = 0  # that its pool holds beyond the target's


@dataclass(frozen=True)
class Capacity:
    max_length: int
    max_sequences: int
    kv_tokens: int
    idle_tokens: int | None  # None turns prefix caching off
    max_rows: int = CPU_ROWS


def make_pool(tokens: int, idle_tokens: int | None) -> PagePool:
    return PagePool(-(-tokens // PAGE_SIZE), PAGE_SIZE, None if idle_tokens is None else idle_tokens // PAGE_SIZE)


def free_bytes(device: str, settings: Settings) -> int:
    if not is_gpu(device):
        return available_memory_bytes()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0, int(free - (1 - settings.gpu_memory_utilization) * total) - GPU_WORKSPACE_BYTES)


def fit(settings: Settings, max_positions: int, models: list[Footprint], free_bytes: dict[str, int]) -> Capacity:
    if (settings.max_model_len or 0) > max_positions:
        raise OptionError(f"max_model_len is {settings.max_model_len}, but the model has {max_positions} positions")
    weights: Counter[str] = Counter()
    per_token: Counter[str] = Counter()
    for model in models:
        # A GPU's pool takes all its memory at once.
        weights[model.device] += (
            model.weight_bytes + is_gpu(model.device) * model.branch_tokens * model.kv_bytes_per_token
        )
        per_token[model.device] += model.kv_bytes_per_token
        if weights[model.device] + PAGE_SIZE * per_token[model.device] > free_bytes[model.device]:
            raise CapacityError(
                f"{model.name} is too large for the memory: the weights need {weights[model.device] / 1e9:.1f} GB "
                f"on {model.device}, and {free_bytes[model.device] / 1e9:.1f} GB are free; "
                f"try quantization{', tensor_parallel_size' * is_gpu(model.device)} or a smaller model"
            )
    room = {device: (free_bytes[device] - weights[device]) // per_token[device] for device in weights}
    most = min(room.values())
    for name in ("kv_cache_tokens", "max_model_len"):
        if (getattr(settings, name) or 0) > most:
            raise CapacityError(
                f"{name} is {getattr(settings, name)}, but the free memory holds the KV of {most} tokens"
            )

    max_sequences = settings.max_num_seqs or DEFAULT_MAX_SEQUENCES
    length = settings.max_model_len or max_positions
    usual = min(tokens if is_gpu(device) else int(tokens * KV_SHARE) for device, tokens in room.items())
    affordable = max(usual, settings.max_model_len or PAGE_SIZE)
    kv_tokens = settings.kv_cache_tokens or min(affordable, max_sequences * (length + PAGE_SIZE))
    on_gpu = is_gpu(models[0].device)
    idle_tokens = kv_tokens if on_gpu else IDLE_PREFIX_BYTES // per_token.total()
    return Capacity(
        min(length, kv_tokens),
        max_sequences,
        kv_tokens,
        idle_tokens if settings.enable_prefix_caching else None,
        max(GPU_ROWS if on_gpu else CPU_ROWS, 2 * max_sequences),
    )
