"""A model that is to be run: its checkpoint, its precision and its device. The weights load on first use."""

import filecmp
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from saguaro.checkpoints.adapter import OWN
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.files import first_bytes
from saguaro.checkpoints.gguf.header import read_header
from saguaro.checkpoints.heads.opening import open_mtp
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import CacheBytes, Precision
from saguaro.checkpoints.sources import adapter_folder_of, open_adapter, open_model, take_own_files
from saguaro.checkpoints.towers import GgufTower
from saguaro.checkpoints.weight_cache import CacheEntry
from saguaro.config import Settings
from saguaro.errors import ModelError, OptionError
from saguaro.kv.pages import PagePool
from saguaro.launch.capacity import Capacity, Footprint
from saguaro.machine.device import device_of
from saguaro.machine.placement import Placement, make_backend
from saguaro.models.architecture import Decoder
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.blocks.weights import Name
from saguaro.models.heads.head import Head
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.split import UNSPLIT, Split
from saguaro.ops.backend import Backend
from saguaro.ops.kinds import NATIVE, TORCH, BackendKind
from saguaro.progress import progress
from saguaro.runtime.heads import head_runner
from saguaro.runtime.runner import Runner
from saguaro.text.tokenizer import Tokenizer, tokenizer_json
from saguaro.text.translation import Translation
from saguaro.text.vocabulary import Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from saguaro.ops.cpu import CpuBackend

# Loaded weights. Engines that are given the same cache share them.
ModelCache = dict[tuple[object, ...], Decoder]


class Share(NamedTuple):
    """What one device holds of a split model."""

    tensor_bytes: dict[Name, float]
    layers: range  # whose mixers and caches it has
    cache_bytes: CacheBytes


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    precision: Precision
    device: str
    backend: str
    model_cache: ModelCache
    shard: Shard = WHOLE
    aux_layers: AuxLayers = NO_AUX_LAYERS  # what its drafter needs of a target
    split: Split = UNSPLIT

    @property
    def _key(self) -> tuple[object, ...]:
        adapters = tuple((name, adapter.digest) for name, adapter in self.checkpoint.adapters.items())
        return self.checkpoint.identity, adapters, self.precision, self.device, self.backend, self.shard, self.split

    @property
    def kind(self) -> BackendKind:
        return device_of(self.device).backend_kind(self.backend)

    def footprint(self, local_ranks: int = 1, branch_tokens: int = 0) -> Footprint:
        """Of all the ranks on this device. Those on other devices are taken to have as much memory as the first."""
        device = device_of(self.device)
        ranks = device.for_ranks(local_ranks).count(self.device)
        size = self.precision.weight_bytes(self.checkpoint, self.kind) // self.shard.size
        adapter_bytes = sum(adapter.size_bytes for adapter in self.checkpoint.adapters.values())
        weight_bytes = 0 if self._key in self.model_cache else ranks * (size + adapter_bytes)
        token, recent_token, state = (ranks * size for size in self.precision.cache_bytes(self.checkpoint, self.shard))
        window = self.checkpoint.architecture.window
        mapped = int(ranks * size * (1 - self.pageable_share())) if self._is_mapped else 0
        return Footprint(
            self.checkpoint.name, self.device, weight_bytes, token, branch_tokens, window, recent_token, state, mapped
        )

    def shares(self) -> tuple[Share, Share]:
        """What lies on the CPU, and what on the device."""
        shape, host_layers = self.checkpoint.architecture, self.split.host_layers
        on_host = {
            name
            for name, needed in shape.tensors.items()
            if self.split.has_on_host(name.role, name.layer, bool(needed.experts), shape.tied)
        }

        def share(is_host: bool, kind: BackendKind, layers: range) -> Share:
            sizes = self.precision.tensor_bytes(self.checkpoint, kind)
            own = {name: size for name, size in sizes.items() if (name in on_host) == is_host}
            return Share(own, layers, self.precision.cache_bytes(self.checkpoint, self.shard, layers))

        return share(True, NATIVE, range(host_layers)), share(False, self.kind, range(host_layers, len(shape.layers)))

    def footprints(self, local_ranks: int = 1) -> list[Footprint]:
        """One for each device. The CPU's comes first, since it sets the size of a pass."""
        whole = self.footprint(local_ranks)
        if not self.split:
            return [whole]
        found: list[Footprint] = []
        for device, share in zip(("cpu", self.device), self.shares(), strict=True):
            size = int(sum(share.tensor_bytes.values()))
            own = replace(
                whole,
                device=device,
                weight_bytes=size if whole.weight_bytes else 0,
                kv_bytes_per_token=share.cache_bytes.token,
                recent_bytes_per_token=share.cache_bytes.recent_token,
                state_bytes=share.cache_bytes.state,
                mapped_bytes=int(size * (1 - self.pageable_share())) if self._is_mapped and not found else 0,
            )
            found.append(own)
        return found

    @property
    def _is_mapped(self) -> bool:
        """Whether it runs from a file of the weight cache, or its part on the CPU does."""
        is_cached = (self.kind.maps_weights or bool(self.split)) and self.checkpoint.is_worth_caching
        return is_cached and CacheEntry(self.checkpoint, self.precision, self.shard).can_be_kept()

    def pageable_share(self) -> float:
        """The share of the weights that need not be in memory at once: mapped experts that a token does not choose."""
        if not self._is_mapped:
            return 0
        sizes = self.shares()[0].tensor_bytes if self.split else self.precision.tensor_bytes(self.checkpoint)
        stacks = {name: own for name, own in self.checkpoint.architecture.tensors.items() if own.experts}
        idle = sum(
            size * (1 - stacks[name].chosen / stacks[name].experts) for name, size in sizes.items() if name in stacks
        )
        return idle / max(1, sum(sizes.values()))

    def pool(self, capacity: Capacity, branch_tokens: int = 0) -> PagePool:
        return capacity.pool(self.footprint(branch_tokens=branch_tokens))

    @property
    def workload(self) -> str:
        """All that its speed depends on. The values of the weights do not count."""
        shape = self.checkpoint.architecture
        sizes = (
            shape.parameters,
            shape.active_parameters,
            len(shape.layers),
            shape.hidden,
            self.precision.cache_bytes(self.checkpoint),
            shape.vocab,
            self.precision.weight_bytes(self.checkpoint),
        )
        return repr((sizes, self.checkpoint.dtype, self.precision, self.backend))

    def loaded(self, placement: Placement) -> tuple[Decoder, Backend]:
        backend = make_backend(placement, self.backend)
        if self._key not in self.model_cache:
            with progress(
                f"Loading {self.checkpoint.name}", self.checkpoint.architecture.parameters // self.shard.size
            ) as advance:
                self.model_cache[self._key] = load_decoder(
                    self.checkpoint, backend, self.precision, advance, self.shard, self.split, self._host(placement)
                )
        return self.model_cache[self._key], backend

    def runner(self, placement: Placement, pool: PagePool, target: Runner | None = None) -> Runner:
        """`target` is needed by a head that reads its cache."""
        if isinstance(self.checkpoint.architecture, Head):
            return head_runner(*self.loaded(placement), pool, target)
        return Runner(*self.loaded(placement), pool, aux_layers=self.aux_layers, host=self._host(placement))

    def _host(self, placement: Placement) -> "CpuBackend | None":
        if not self.split:
            return None
        from saguaro.ops.cpu import CpuBackend

        return CpuBackend(placement.threads, placement.cpus)


def open_target(settings: Settings) -> Checkpoint:
    target = open_model(settings.model, settings.revision, settings.hf_token)
    if settings.lora and OWN in target.adapters:
        raise OptionError(
            f"{settings.model} has an adapter already, so lora cannot add one; give its base as the model"
        )
    sources = {**({OWN: settings.lora} if settings.lora else {}), **(settings.lora_modules or {})}
    opened = {name: open_adapter(source, target, settings.hf_token) for name, source in sources.items()}
    target.adapters = {**target.adapters, **opened}
    if settings.lora and (folder := adapter_folder_of(settings.lora, settings.hf_token)):
        take_own_files(target, folder)
    if settings.mmproj:
        if not isinstance(target.tower, GgufTower):
            raise OptionError(f"mmproj is for a GGUF model, and {settings.model} is none")
        projector = Path(settings.mmproj).expanduser().absolute()
        read_header(projector)  # only to refuse a file that is missing or of another kind
        target.tower = replace(target.tower, given=projector)
    return _as_asked(settings, target)


def open_draft(settings: Settings, name: str, target: Callable[[], Checkpoint] | None = None) -> Checkpoint:
    """A head is opened for `target`, or by default for the model in the settings."""
    target = target or partial(open_model, settings.model, settings.revision, settings.hf_token)
    if name == "mtp":
        return _as_asked(settings, open_mtp(target()))
    return _as_asked(settings, open_model(name, settings.draft_revision, settings.hf_token, target))


def _as_asked(settings: Settings, checkpoint: Checkpoint) -> Checkpoint:
    if settings.load_format != "dummy":
        return checkpoint
    from saguaro.checkpoints.dummy import DummyCheckpoint

    return DummyCheckpoint(checkpoint)


def aux_layers_of(draft: Checkpoint) -> AuxLayers:
    return draft.architecture.aux_layers if isinstance(draft.architecture, Head) else NO_AUX_LAYERS


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    with _reading_tokenizer(checkpoint):
        return Tokenizer.load(checkpoint.tokenizer_source)


def load_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    with _reading_tokenizer(checkpoint):
        return read_vocabulary(checkpoint.tokenizer_source, checkpoint.eos_ids)


def load_translation(target: Vocabulary, draft: Checkpoint) -> Translation:
    vocabulary = load_vocabulary(draft)
    with _reading_tokenizer(draft):
        return Translation(target, vocabulary, tokenizer_json(draft.tokenizer_source))


def foreign_vocabulary(target: Checkpoint, draft: Checkpoint) -> Vocabulary | None:
    """The target's, if the draft has another. Siblings mostly have the very same file, and a head has none."""
    if aux_layers_of(draft) or filecmp.cmpfiles(target.location, draft.location, ["tokenizer.json"], shallow=False)[0]:
        return None
    vocabulary = load_vocabulary(target)
    return None if vocabulary.agrees_with(load_vocabulary(draft)) else vocabulary


@contextmanager
def _reading_tokenizer(checkpoint: Checkpoint) -> Iterator[None]:
    if isinstance(source := checkpoint.tokenizer_source, Path):
        if not (source / "tokenizer.json").exists():
            raise ModelError(f"{source} has no tokenizer.json; transformers' save_pretrained writes one")
        first_bytes(source / "tokenizer.json")
    try:
        yield
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"cannot read the tokenizer in {checkpoint.location}: {error}") from None


def target_model(
    settings: Settings, checkpoint: Checkpoint, device: str, model_cache: ModelCache, rank: int = 0
) -> Model:
    shard = Shard(rank, settings.tensor_parallel_size)
    checkpoint.architecture.check_ranks(shard.size)
    precision = _precision(settings, checkpoint, settings.quantization, "none")
    precision = replace(precision, kv_cache_dtype=settings.kv_cache_dtype)
    return Model(checkpoint, precision, device, settings.backend, model_cache, shard)


def draft_model(settings: Settings, checkpoint: Checkpoint, device: str) -> Model:
    own = device_of(device)
    # The torch back end would hold quantised weights as float32.
    usual = "none" if own.is_accelerator and own.backend_kind(settings.backend) is TORCH else own.draft_quantization
    precision = _precision(settings, checkpoint, settings.draft_quantization, usual)
    # On a card, a small model's KV cache may take more than its weights, and both take room from the target.
    if own.has_own_memory and (checkpoint.is_quantized or precision.quantization != "none"):
        precision = replace(precision, kv_cache_dtype="int8")
    return Model(checkpoint, precision, device, settings.backend, {})


def _precision(settings: Settings, checkpoint: Checkpoint, asked: str | None, usual: str) -> Precision:
    if not checkpoint.is_quantized:
        return Precision(settings.dtype, asked or usual)
    if asked not in (None, "none"):
        raise OptionError(f"{checkpoint.name} is already quantised, and keeps its values; leave out {asked}")
    return Precision(settings.dtype)
