"""From settings to a running engine. This is the only place that knows what the modes mean."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self, TextIO

import torch

from saguaro.config import Settings
from saguaro.engine.driver import Driver
from saguaro.engine.intake import Intake
from saguaro.engine.loop import Engine
from saguaro.engine.pacing import Pacer
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.trace import Trace
from saguaro.engine.verifier import Verifier
from saguaro.errors import OptionError
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, fit, make_pool
from saguaro.launch.child import ChildChannel
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.models import Model, Shelf
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware, available_memory_bytes
from saguaro.machine.placement import Layout
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.loader import Precision
from saguaro.runtime.runner import Runner
from saguaro.speculation.messages import FromSpeculator
from saguaro.speculation.remote import RemoteSpeculator
from saguaro.speculation.speculator import NoSpeculator, Speculator
from saguaro.text.tokenizer import Tokenizer, same_file
from saguaro.theory.forecast import Costs
from saguaro.tuning import probe
from saguaro.tuning.choice import choose

logger = logging.getLogger(__name__)

# Rows in a pass. The products gain nothing from more, and sequences that decode would wait longer.
MAX_ROWS = 256


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    intake: Intake
    driver: Driver
    settings: Settings
    layout: Layout
    owned: ExitStack

    def close(self) -> None:
        self.driver.close()
        self.owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def assemble(settings: Settings, shelf: Shelf | None = None) -> Assembly:
    drafting.check_plugins(settings)
    on = placement.devices(settings)
    target, draft = _models(settings, on, {} if shelf is None else shelf)
    models = [target, draft] if draft else [target]
    shape = target.checkpoint.architecture
    capacity = fit(settings, shape.max_positions, [m.footprint for m in models], {d: _free_bytes(d) for d in on})
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        traces = [Trace(stack.enter_context(create(settings.trace)))] if settings.trace else []
        # Its imports take a second, which loading hides. But a pair that does not suit gets no download.
        tokenizer = thread.submit(_tokenizer, *(model.checkpoint for model in models))
        for model in models:
            model.checkpoint.fetch(before_download=tokenizer.result)
        choice = choose(settings, Hardware.detect(), on, partial(_costs, target, draft, tokenizer.result))
        layout = choice.layout
        source = str(draft.checkpoint.folder) if draft else settings.draft or ""
        setup = DraftSetup(settings, source, layout.draft, capacity, shape.vocab)
        speculator = stack.enter_context(running_speculator(layout.mode, setup, draft))
        # A child process loads the draft meanwhile.
        runner = target.runner(layout.target, make_pool(capacity.kv_tokens, capacity.idle_tokens))
        intake = _intake(target.checkpoint, tokenizer.result(), runner, setup, drafts=layout.mode != "ar")
        if isinstance(speculator, RemoteSpeculator):
            speculator.wait_until_ready()
        pacer = Pacer(choice.verify_s, may_pause=settings.mode == "auto")
        verifier = Verifier(runner, drafting.make_coupling(settings))
        engine = Engine(_scheduler(runner, capacity), verifier, speculator, pacer)
        engine.observers += [stack.enter_context(closing(trace)) for trace in traces]
        logger.info("Mode %s on %s: %s.", layout.mode, layout, choice.reason)
        return Assembly(engine, intake, Driver(engine), settings, layout, stack.pop_all())


def create(path: str | os.PathLike[str]) -> TextIO:
    try:
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None


def _models(settings: Settings, on: tuple[str, str], shelf: Shelf) -> tuple[Model, Model | None]:
    precision = Precision(settings.dtype, settings.quantization or "none")
    target = Model(Checkpoint(settings.model), precision, on[0], settings.backend, shelf)
    if settings.mode == "ar" or settings.draft is None or not drafting.is_model(settings.draft):
        return target, None
    return target, drafting.draft_model(settings, settings.draft, on[1])


def _costs(target: Model, draft: Model | None, settle: Callable[[], object], layout: Layout) -> Costs:
    def measure() -> probe.Timing:
        tokens = max(probe.TARGET_ROWS)
        big = target.runner(layout.target, make_pool(tokens, None))
        small = draft.runner(layout.draft, make_pool(tokens, None)) if draft else None
        settle()  # nothing else may run beside the probe
        logger.info("Timing %s on %s, once for this machine.", layout.mode, layout)
        return probe.measure(big, small, together=layout.mode == "ssd")

    machine = [placement.device_name(place.device) for place in (layout.target, layout.draft)]
    return probe.remembered((machine, layout, target.workload, draft and draft.workload), measure).costs()


def running_speculator(mode: str, setup: DraftSetup, draft: Model | None = None) -> AbstractContextManager[Speculator]:
    """`draft` saves loading the weights again, where they are to run in this process."""
    speculator: Speculator = NoSpeculator()
    if mode == "sd":
        speculator = drafting.make_inline(setup, draft, MAX_ROWS)
    elif mode == "ssd":
        speculator = RemoteSpeculator(partial(_start_child, setup))
    return _shut_down_after(speculator)


@contextmanager
def _shut_down_after(speculator: Speculator) -> Iterator[Speculator]:
    try:
        yield speculator
    finally:
        speculator.shutdown()


def _intake(checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, setup: DraftSetup, drafts: bool) -> Intake:
    return Intake(
        tokenizer,
        runner.pool,
        runner.vocab,
        eos_ids=checkpoint.eos_ids | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set()),
        max_length=setup.capacity.max_length,
        lookahead=setup.lookahead if drafts else 0,
        defaults=checkpoint.sampling_defaults,
        adaptive=setup.settings.lookahead is None,
    )


def _start_child(setup: DraftSetup) -> ChildChannel:
    channel = ChildChannel("saguaro.launch.speculator_process", FromSpeculator)
    channel.send(setup)
    return channel


def _scheduler(runner: Runner, capacity: Capacity) -> Scheduler:
    return Scheduler(runner.pool, capacity.max_sequences, max(MAX_ROWS, 2 * capacity.max_sequences))


def _tokenizer(target: Checkpoint, draft: Checkpoint | None = None) -> Tokenizer:
    tokenizer = Tokenizer.load(target.folder)
    if draft is not None and not same_file(target.folder, draft.folder):
        tokenizer.check_pairing(Tokenizer.load(draft.folder), draft.name)
    return tokenizer


def _free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else available_memory_bytes()
