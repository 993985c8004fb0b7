"""Fits the weights, the KV cache and the context into memory, before anything is loaded."""

from collections import Counter
from dataclasses import dataclass, replace

from saguaro.config import Settings
from saguaro.errors import CapacityError, OptionError
from saguaro.kv.allowance import Affordable, everything
from saguaro.kv.hybrid import pool_of
from saguaro.kv.pages import MAX_IMAGE_ROWS, PAGE_SIZE, HybridConfig, PagePool
from saguaro.machine.device import Cpu, device_of
from saguaro.machine.hardware import available_memory_bytes

DEFAULT_MAX_SEQUENCES = 32
# The share of a device's memory left after the weights that resume points may take.
RESUME_SHARE = 0.25
# A draft's pass has no more than the largest CUDA graph. A larger step is cut into several, which all run as graphs.
MAX_DRAFT_PASS_ROWS = 512
# Resume points that stay at least: a system prompt's, and those of the last two turns.
MIN_RESUME_POINTS = 3
# The most, for each full context that the pool has.
RESUME_POINTS_PER_CONTEXT = 4
# The most slots for the branches of a draft with windows or states, where a slot may take a megabyte.
MAX_HYBRID_BRANCH_TOKENS = 2048


@dataclass(frozen=True)
class Footprint:
    name: str
    device: str
    weight_bytes: int
    kv_bytes_per_token: int
    branch_tokens: int = 0  # that its pool holds beyond the target's
    # The rest is for models with windows or recurrent layers; see kv/hybrid.py.
    window: int = 0
    recent_bytes_per_token: int = 0
    state_bytes: int = 0
    # Weights that every pass reads from a mapped file. The system reports their memory as free.
    mapped_bytes: int = 0
    pass_rows: int = 0  # where the CPU, and not its own device, sets the size of a pass

    @property
    def on_accelerator(self) -> bool:
        return device_of(self.device).is_accelerator

    @property
    def resume_point_bytes(self) -> int:
        return -(-self.window // PAGE_SIZE) * PAGE_SIZE * self.recent_bytes_per_token + self.state_bytes

    def hybrid(self, running_slots: int, pass_rows: int, points: int) -> HybridConfig | None:
        if not (self.window or self.state_bytes):
            return None
        scratch_tokens = min(self.branch_tokens, MAX_HYBRID_BRANCH_TOKENS)
        return HybridConfig(self.window, self.state_bytes > 0, running_slots, points, pass_rows, scratch_tokens)

    def fixed_bytes(self, running_slots: int, length: int) -> int:
        """All but the pages of verified tokens. On a CPU, only what is written counts."""
        own = replace(self, window=min(self.window, length))
        if self.on_accelerator:
            pass_rows = max(self.pass_rows or device_of(self.device).max_rows, 2 * running_slots)
            hybrid = own.hybrid(running_slots, pass_rows, MIN_RESUME_POINTS)
        else:
            own = replace(own, branch_tokens=0)
            hybrid = own.hybrid(running_slots, pass_rows=0, points=0)
        total = own.weight_bytes + own.branch_tokens * own.kv_bytes_per_token
        if hybrid:
            total += hybrid.recent_pages(PAGE_SIZE) * PAGE_SIZE * own.recent_bytes_per_token
            total += hybrid.states * own.state_bytes
        return total


@dataclass(frozen=True)
class Retention:
    """What finished sequences may leave behind for later prompts: every page of the pool, and these resume points."""

    resume_points: int
    host_bytes: int  # that all the caches in the host's memory take when they are full
    mapped_bytes: int

    def affordable(self) -> float:
        """The share of those caches that would fit the memory that is free now.

        They grow only while they are smaller than that, so they leave at least as much as they take.
        """
        return (available_memory_bytes() - self.mapped_bytes) / self.host_bytes


@dataclass(frozen=True)
class Capacity:
    max_length: int
    max_sequences: int
    kv_tokens: int
    retention: Retention | None  # None turns prefix caching off
    max_rows: int = Cpu.max_rows

    @staticmethod
    def for_one(tokens: int) -> "Capacity":
        """One sequence, which may run in a single pass."""
        return Capacity(tokens, 1, tokens, None, tokens)

    def pool(self, model: Footprint) -> PagePool:
        tokens, retention = self.kv_tokens + model.branch_tokens, self.retention
        pass_rows = self.max_rows + (MAX_IMAGE_ROWS if model.window else 0)
        hybrid = model.hybrid(self.max_sequences, pass_rows, retention.resume_points if retention else 0)
        if retention is None:
            return make_pool(tokens, None, hybrid)
        return make_pool(tokens, tokens, hybrid, everything if model.on_accelerator else retention.affordable)


def make_pool(
    tokens: int, idle_tokens: int | None, hybrid: HybridConfig | None = None, affordable: Affordable = everything
) -> PagePool:
    idle_pages = None if idle_tokens is None else idle_tokens // PAGE_SIZE
    return pool_of(-(-tokens // PAGE_SIZE), PAGE_SIZE, idle_pages, hybrid, affordable)


def _bytes_left(models: list[Footprint], free_bytes: dict[str, int], running_slots: int, length: int) -> dict[str, int]:
    """On each device, for pages."""
    left = {model.device: free_bytes[model.device] for model in models}
    for model in models:
        left[model.device] -= model.fixed_bytes(running_slots, length)
    return left


def _running_slots(settings: Settings, length: int, models: list[Footprint], free_bytes: dict[str, int]) -> int:
    """How many sequences may run at once. Their windows and states take at most a quarter of what one would leave."""
    for count, model in enumerate(models, 1):
        loaded = [one for one in models[:count] if one.device == model.device]
        needed = sum(one.fixed_bytes(1, length) + PAGE_SIZE * one.kv_bytes_per_token for one in loaded)
        if needed > free_bytes[model.device]:
            remedies = "quantization, n_gpu_layers, tensor_parallel_size" if model.on_accelerator else "quantization"
            raise CapacityError(
                f"{model.name} is too large for the memory: the weights need {needed / 1e9:.1f} GB "
                f"on {model.device}, and {free_bytes[model.device] / 1e9:.1f} GB are free; "
                f"try {remedies} or a smaller model"
            )
    beside_one = _bytes_left(models, free_bytes, 1, length)

    def fits(running_slots: int, share: float) -> bool:
        left = _bytes_left(models, free_bytes, running_slots, length)
        return all(left[device] >= (1 - share) * beside_one[device] for device in left)

    if settings.max_num_seqs and not fits(settings.max_num_seqs, 0.99):
        raise CapacityError(
            f"max_num_seqs is {settings.max_num_seqs}, but the free memory cannot hold so many windows and states"
        )
    return settings.max_num_seqs or next(
        running_slots for running_slots in range(DEFAULT_MAX_SEQUENCES, 0, -1) if fits(running_slots, 0.25)
    )


def _resume_points(models: list[Footprint], spare_bytes: dict[str, int], contexts: int) -> int:
    """How many each model keeps."""
    points = RESUME_POINTS_PER_CONTEXT * contexts
    for device, spare in spare_bytes.items():
        if each := sum(model.resume_point_bytes for model in models if model.device == device):
            points = min(points, MIN_RESUME_POINTS + int(RESUME_SHARE * max(0, spare)) // each)
    return points


def _retention(models: list[Footprint], capacity: Capacity, points: int) -> Retention:
    on_host = [model for model in models if not model.on_accelerator]
    host_bytes = sum(
        model.fixed_bytes(capacity.max_sequences, capacity.max_length)
        - model.weight_bytes
        + capacity.kv_tokens * model.kv_bytes_per_token
        + points * model.resume_point_bytes
        for model in on_host
    )
    return Retention(points, host_bytes, sum(model.mapped_bytes for model in on_host))


def fit(settings: Settings, max_positions: int, models: list[Footprint], free_bytes: dict[str, int]) -> Capacity:
    if (settings.max_model_len or 0) > max_positions:
        raise OptionError(f"max_model_len is {settings.max_model_len}, but the model has {max_positions} positions")
    length = settings.max_model_len or max_positions
    max_sequences = _running_slots(settings, length, models, free_bytes)
    left = _bytes_left(models, free_bytes, max_sequences, length)
    per_token: Counter[str] = Counter()
    for model in models:
        # Where every layer has a window, tokens cost nothing more.
        per_token[model.device] += max(1, model.kv_bytes_per_token)
    max_tokens = min(left[device] // per_token[device] for device in left)
    for name in ("kv_cache_tokens", "max_model_len"):
        if (getattr(settings, name) or 0) > max_tokens:
            raise CapacityError(
                f"{name} is {getattr(settings, name)}, but the free memory holds the KV of {max_tokens} tokens"
            )

    devices = [device_of(name) for name in left]
    contexts = max_sequences
    points = 0
    if settings.enable_prefix_caching:
        contexts = max(contexts, min(device.min_contexts for device in devices))
        # On an accelerator, resume points take their memory from the pages, but never from those that were asked for.
        asked = max(settings.kv_cache_tokens or length, settings.max_model_len or 0)
        accelerators = [device.name for device in devices if device.is_accelerator]
        spare = left | {name: left[name] - asked * per_token[name] for name in accelerators}
        points = _resume_points(models, spare, contexts)
        for model in models:
            if model.on_accelerator:
                left[model.device] -= (points - MIN_RESUME_POINTS) * model.resume_point_bytes

    usual = min(int(left[device.name] // per_token[device.name] * device.kv_share) for device in devices)
    affordable = max(usual, settings.max_model_len or PAGE_SIZE)
    kv_tokens = settings.kv_cache_tokens or min(affordable, contexts * (length + PAGE_SIZE))
    max_rows = max(device_of(models[0].device).max_rows, 2 * max_sequences)
    capacity = Capacity(min(length, kv_tokens), max_sequences, kv_tokens, None, max_rows)
    if not settings.enable_prefix_caching:
        return capacity
    return replace(capacity, retention=_retention(models, capacity, points))
