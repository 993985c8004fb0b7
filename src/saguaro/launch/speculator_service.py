"""A speculator as a service: it loads a draft once, and drafts for one engine after another."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.errors import ModelError, OptionError
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, fit
from saguaro.launch.fitting import Machine
from saguaro.launch.models import aux_layers_of, draft_model, load_vocabulary, open_draft
from saguaro.machine import placement
from saguaro.machine.placement import Devices
from saguaro.transport import worker
from saguaro.transport.network import Listener
from saguaro.transport.protocol import Hello, SpeculatorEnd

logger = logging.getLogger(__name__)


class SpeculatorService:
    def __init__(self, settings: Settings, target: str | None = None) -> None:
        """`settings.model` is the draft, and `device` and `threads` are its own. A head needs its `target`."""
        self._settings = settings = replace(settings, draft=settings.model, draft_revision=settings.revision)
        drafting.check_plugins(settings)
        machine = Machine.detect(settings)
        device = machine.placements[0].target
        self._placement = placement.taking_turns(settings, machine.hardware, Devices(device, device)).draft
        self._target = open_model(target, token=settings.hf_token) if target else None
        self._model = None
        self._capacity = Capacity(0, 0, 0, None)
        if drafting.is_model(settings.model):
            checkpoint = open_draft(settings, settings.model, self._target_of_head)
            if aux_layers_of(checkpoint).reads_cache:
                raise OptionError(f"{checkpoint.name} reads the target's cache, so it cannot draft on another host")
            self._vocabulary = load_vocabulary(checkpoint)
            self._model = draft_model(settings, checkpoint, device)
            needs = self._model.footprint(branch_tokens=drafting.branch_tokens(settings))
            free = {device: machine.free_bytes(device)}
            self._capacity = fit(settings, checkpoint.architecture.max_positions, [needs], free)
            self._model.loaded(self._placement)

    def draft_for(self, hello: Hello, listener: Listener) -> NoReturn:
        settings = replace(self._settings, coupling=hello.coupling, saguaro_c=hello.saguaro_c)
        # A grammar needs the target's tokenizer. Without it the draft ignores grammars, and only guesses worse.
        tokenizer = self._target
        foreign = None
        if self._model is not None:
            draft = self._model.checkpoint
            if aux_layers_of(draft):
                self._check_target(hello)
            elif hello.vocabulary.agrees_with(self._vocabulary):
                tokenizer = draft
            else:
                logger.info("The engine's tokenizer differs from the draft's, so text is carried between the two.")
                foreign = hello.vocabulary
        location = str(tokenizer.location) if tokenizer else None
        setup = drafting.DraftSetup(
            settings,
            settings.model,
            self._placement,
            self._capacity,
            hello.vocab,
            location,
            foreign,
            copies=self._model is not None,
        )
        logger.info("Drafting for an engine, on %s.", self._placement)
        speculator = drafting.make_ahead(setup, self._model)
        worker.serve(speculator, SpeculatorEnd(listener, hello.vocab, speculator.proposer.primary.aux_width))

    def _target_of_head(self) -> Checkpoint:
        if self._target is None:
            raise OptionError(f"{self._settings.model} is a head; name the model that it drafts for with --target")
        return self._target

    def _check_target(self, hello: Hello) -> None:
        target = self._target_of_head()
        shape = target.architecture
        sizes = {
            "width": (shape.hidden, hello.hidden),
            "depth": (len(shape.layers), hello.layers),
            "vocabulary's size": (shape.vocab, hello.vocab),
        }
        for what, (ours, theirs) in sizes.items():
            if ours != theirs:
                raise ModelError(f"its head drafts for {target.name}, whose {what} is {ours}; the engine's is {theirs}")
        if not hello.vocabulary.agrees_with(self._vocabulary):
            raise ModelError(f"its head drafts for {target.name}, which has another tokenizer than the engine's model")


def run_service(settings: Settings, address: str, target: str | None = None) -> NoReturn:
    with closing(Listener(address)) as listener:
        service = SpeculatorService(settings, target)
        logger.info("Listening on %s", listener.address)
        while True:
            hello = listener.accept()
            with worker.reporting_failure(listener):
                service.draft_for(hello, listener)
