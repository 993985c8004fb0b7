"""From settings to a running engine. This is the only place that knows what the modes mean."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TextIO

import torch

from saguaro.config import Settings
from saguaro.engine.driver import Driver
from saguaro.engine.intake import Intake
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.trace import Trace
from saguaro.engine.verifier import Verifier
from saguaro.errors import OptionError
from saguaro.launch import drafting, placement
from saguaro.launch.capacity import Capacity, Footprint, fit, make_pool
from saguaro.launch.child import ChildChannel
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.hardware import Hardware, available_memory_bytes
from saguaro.launch.placement import Place
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder
from saguaro.models.loader import Precision, load_decoder
from saguaro.progress import progress
from saguaro.runtime.runner import Runner
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import FromSpeculator
from saguaro.speculation.remote import RemoteSpeculator
from saguaro.speculation.speculator import NoSpeculator, Speculator
from saguaro.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_LOOKAHEAD, DEFAULT_BUDGET = 3, 8
# Rows in a pass. The products gain nothing from more, and sequences that decode would wait longer.
MAX_ROWS = 256


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    intake: Intake
    driver: Driver
    mode: str
    place: Place  # the target's
    description: str  # all the hardware that it uses
    budget: int
    owned: ExitStack

    def close(self) -> None:
        self.driver.close()
        self.owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class Shelf:
    """Loaded targets. Engines that are given the same shelf share their weights."""

    decoders: dict[tuple[object, ...], Decoder] = field(default_factory=dict)


def assemble(settings: Settings, shelf: Shelf | None = None) -> Assembly:
    drafting.check_plugins(settings)
    hardware, on = Hardware.detect(), placement.devices(settings)
    mode = _mode(settings, hardware, on)
    arrange = placement.side_by_side if mode == "ssd" else placement.taking_turns
    place, draft_place = arrange(settings, hardware, on)
    shelf = shelf or Shelf()

    target = Checkpoint(settings.model)
    source = settings.draft if mode != "ar" else None
    draft = Checkpoint(source) if source and drafting.is_model(source) else None
    precision = Precision(settings.dtype, settings.quantization or "none")
    draft_precision = Precision(settings.dtype, settings.draft_quantization or "int8")
    key = (target.folder, precision, place.device, settings.backend)
    footprints = [_footprint(target, precision, place, loaded=key in shelf.decoders)]
    footprints += [_footprint(draft, draft_precision, draft_place)] if draft else []
    capacity = fit(settings, target.architecture.max_positions, footprints, {d: _free_bytes(d) for d in on})
    tokenizer = _tokenizer(target, draft)
    target.fetch()
    if draft:
        draft.fetch()
        source = str(draft.folder)

    with ExitStack() as stack:
        traces = [Trace(stack.enter_context(create(settings.trace)))] if settings.trace else []
        speculator: Speculator = NoSpeculator()
        lookahead = (settings.lookahead or DEFAULT_LOOKAHEAD) if source else 0
        budget = (settings.cache_budget or DEFAULT_BUDGET) if mode == "ssd" else 0
        if source:
            vocab = target.architecture.vocab
            setup = DraftSetup(settings, source, draft_precision, draft_place, capacity, vocab, lookahead, budget)
            speculator = make_speculator(mode, setup)
            stack.callback(speculator.shutdown)
        # A child process loads the draft meanwhile.
        backend = placement.make_backend(place, settings.backend)
        if key not in shelf.decoders:
            with progress(f"Loading {target.name}", target.architecture.parameters) as advance:
                shelf.decoders[key] = load_decoder(target, backend, precision, advance)
        runner = Runner(shelf.decoders[key], backend, make_pool(capacity.kv_tokens, capacity.idle_tokens))
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        engine = Engine(_scheduler(runner, capacity), Verifier(runner, drafting.make_coupling(settings)), speculator)
        engine.observers += [stack.enter_context(closing(trace)) for trace in traces]
        owned = stack.pop_all()

    eos_ids = target.eos_ids | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set())
    defaults = target.sampling_defaults
    intake = Intake(tokenizer, runner.pool, runner.vocab, eos_ids, capacity.max_length, lookahead, defaults)
    description = f"{place} + {draft_place} for the draft" if mode == "ssd" else str(place)
    logger.info("Mode %s on %s.", mode, description)
    return Assembly(engine, intake, Driver(engine), mode, place, description, budget, owned)


def create(path: str | os.PathLike[str]) -> TextIO:
    try:
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None


def _mode(settings: Settings, hardware: Hardware, on: tuple[str, str]) -> str:
    if settings.mode != "auto":
        return settings.mode
    if settings.draft is None:
        return "ar"
    # A few cores all add memory bandwidth, so the target should have them all.
    spare = on[0] != on[1] or (on[0] == "cpu" and hardware.usable >= 8)
    return "ssd" if spare and settings.draft != "ngram" else "sd"


def make_speculator(mode: str, setup: DraftSetup) -> Speculator:
    if mode == "ar":
        return NoSpeculator()
    if mode == "sd":
        return InlineSpeculator(drafting.make_drafter(setup), setup.vocab, MAX_ROWS)
    return RemoteSpeculator(partial(_start_child, setup))


def _start_child(setup: DraftSetup) -> ChildChannel:
    channel = ChildChannel("saguaro.launch.speculator_process", FromSpeculator)
    channel.send(setup)
    return channel


def _scheduler(runner: Runner, capacity: Capacity) -> Scheduler:
    return Scheduler(runner.pool, capacity.max_sequences, max(MAX_ROWS, 2 * capacity.max_sequences))


def _tokenizer(target: Checkpoint, draft: Checkpoint | None) -> Tokenizer:
    tokenizer = Tokenizer.load(target.folder)
    if draft is not None:
        tokenizer.check_pairing(Tokenizer.load(draft.folder), draft.name)
    return tokenizer


def _footprint(checkpoint: Checkpoint, precision: Precision, place: Place, loaded: bool = False) -> Footprint:
    weight_bytes = 0 if loaded else precision.weight_bytes(checkpoint)
    return Footprint(checkpoint.name, place.device, weight_bytes, precision.kv_bytes_per_token(checkpoint))


def _free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else available_memory_bytes()
