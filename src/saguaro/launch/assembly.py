"""From settings to a running engine. This is the only place that knows what the modes mean."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

from saguaro.config import Settings
from saguaro.engine.driver import Driver
from saguaro.engine.intake import Intake
from saguaro.engine.loop import Engine
from saguaro.engine.pass_size import least_efficient_rows
from saguaro.engine.policy import Policy
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.trace import Trace
from saguaro.engine.verifier import Verifier
from saguaro.errors import RankError
from saguaro.forks import left_alone_by_forks
from saguaro.launch import drafting, speculators
from saguaro.launch.arrangement import Pair, StartTarget
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.models import Model, Shelf, foreign_vocabulary, load_tokenizer
from saguaro.launch.seat import Seat
from saguaro.launch.siblings import with_sibling
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Layout, is_gpu
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.taps import NO_TAPS
from saguaro.runtime.runner import Runner
from saguaro.sampling.grammar import Grammars
from saguaro.speculation.remote import RemoteSpeculator
from saguaro.speculation.speculator import Speculator
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.vocabulary import Vocabulary
from saguaro.theory.search import proposal_shape
from saguaro.theory.trees import Shape
from saguaro.tuning.choice import choose

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    intake: Intake
    driver: Driver
    settings: Settings
    layout: Layout
    owned: ExitStack

    def close(self) -> None:
        if not self.driver.is_inherited:
            self.driver.close()
            self.owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def assemble(
    settings: Settings,
    shelf: Shelf | None = None,
    on_loss: Callable[[RankError], None] = partial(logger.error, "%s"),  # noqa: B008
) -> Assembly:
    """`on_loss` hears of a lost rank from another thread, even while the engine is idle."""
    seat = Seat.of(settings)
    if seat.rank:
        from saguaro.launch.ranks import follow

        follow(settings, seat)
    drafting.check_plugins(settings)
    settings = with_sibling(settings)
    pair = Pair(settings, seat.local_size, {} if shelf is None else shelf)
    options, target = pair.options(), pair.checkpoints[0]
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        traces = [stack.enter_context(closing(Trace(settings.trace)))] if settings.trace else []
        # Its imports take a second, which loading hides. But a model whose tokenizer fails gets no download.
        tokenizer = thread.submit(_tokenizer, settings.chat_template, target)
        foreign = _foreign_vocabulary(*pair.checkpoints)
        for checkpoint in pair.checkpoints:
            checkpoint.fetch(before_download=tokenizer.result)
        start_target: StartTarget = Model.runner
        if seat.size > 1:
            from saguaro.launch.ranks import Team

            start_target = stack.enter_context(closing(Team(settings, seat, on_loss))).runner
        choice = choose(
            settings, Hardware.detect(), options, partial(pair.costs, start_target, tokenizer.result), pair.taps
        )
        layout, vocab = choice.layout, target.architecture.vocab

        pair.unload_drafts(keep=layout.draft.device if layout.mode == "sd" or layout.shares_gpu else None)
        speculator: Speculator | None = None
        if settings.speculator and layout.mode == "ssd":
            speculator = stack.enter_context(speculators.distant_speculator(settings, target))
            pair.taps = speculator.taps
        elif layout.mode == "ar":
            pair.taps = NO_TAPS
        capacity = pair.capacity((layout.target.device, layout.draft.device))
        setup = DraftSetup(settings, pair.draft_source, layout.draft, capacity, vocab, str(target.location), foreign)
        model = pair.target(layout.target.device)
        pool = model.pool(capacity)
        started_target = cache(partial(start_target, model, layout.target_with_spare_cores(), pool))
        if speculator is None:
            draft = pair.draft(layout.draft.device)
            speculator = stack.enter_context(speculators.local_speculator(layout, setup, draft, started_target))
        # A child process loads the draft meanwhile.
        runner = started_target()
        intake = _intake(target, tokenizer.result(), runner, setup, drafts=layout.mode != "ar")
        if isinstance(speculator, RemoteSpeculator) and not speculator.is_ready:
            speculator.wait_until_ready()

        least_rows = None if is_gpu(layout.target.device) else least_efficient_rows(target.architecture)
        scheduler = Scheduler(pool, capacity.max_sequences, capacity.max_rows, least_rows)
        policy = Policy(choice.costs, may_pause=settings.mode == "auto")
        engine = Engine(scheduler, Verifier(runner, drafting.make_coupling(settings)), speculator, policy)
        engine.observers += traces
        logger.info("Mode %s on %s: %s.", layout.mode, layout, choice.reason)
        return Assembly(engine, intake, Driver(engine), settings, layout, left_alone_by_forks(stack.pop_all()))


def _intake(checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, setup: DraftSetup, drafts: bool) -> Intake:
    return Intake(
        tokenizer,
        runner.pool,
        runner.vocab,
        eos_ids=checkpoint.eos_ids | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set()),
        max_length=setup.capacity.max_length,
        shape=proposal_shape(setup.settings) if drafts else Shape(),
        defaults=checkpoint.sampling_defaults,
        grammars=Grammars(tokenizer.as_json),
        allow_control_tokens=setup.settings.allow_control_tokens,
    )


def _foreign_vocabulary(target: Checkpoint, draft: Checkpoint | None = None) -> Vocabulary | None:
    if draft is None or (vocabulary := foreign_vocabulary(target, draft)) is None:
        return None
    logger.info("The tokenizer of %s differs from the target's, so text is carried between the two.", draft.name)
    return vocabulary


def _tokenizer(template: str | None, target: Checkpoint) -> Tokenizer:
    tokenizer = load_tokenizer(target)
    if template is not None:
        tokenizer.use_template(template)
    return tokenizer
