"""A speculator as a service: it loads a draft once, and drafts for one engine after another."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from saguaro.config import Settings
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, fit, free_bytes
from saguaro.launch.models import draft_model, load_tokenizer, open_target
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware, gpu_count
from saguaro.speculation import worker
from saguaro.speculation.network import Listener
from saguaro.speculation.protocol import Hello, SpeculatorEnd

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        """`settings.model` is the draft, and `device` and `threads` are its own."""
        self._settings = settings = replace(settings, draft=settings.model, draft_revision=settings.revision)
        drafting.check_plugins(settings)
        device = placement.devices(settings, gpu_count())[0][0]
        self._place = placement.taking_turns(settings, Hardware.detect(), (device, device)).draft
        self._model, self._vocabulary, self._capacity = None, None, Capacity(0, 0, 0, None)
        if drafting.is_model(settings.model):
            checkpoint = open_target(settings)
            self._model = draft_model(settings, checkpoint, device)
            needs = self._model.footprint(branch_tokens=drafting.branch_tokens(settings))
            free = {device: free_bytes(device, settings)}
            self._capacity = fit(settings, checkpoint.architecture.max_positions, [needs], free)
            self._vocabulary = load_tokenizer(checkpoint).vocabulary
            self._model.loaded(self._place)

    def draft_for(self, hello: Hello, listener: Listener) -> NoReturn:
        if self._vocabulary is not None:
            hello.vocabulary.check_draft(self._vocabulary, self._settings.model)
        settings = replace(self._settings, coupling=hello.coupling, saguaro_c=hello.saguaro_c)
        tokenizer = None if self._model is None else settings.model
        setup = drafting.DraftSetup(settings, settings.model, self._place, self._capacity, hello.vocab, tokenizer)
        logger.info("Drafting for an engine, on %s.", self._place)
        worker.serve(drafting.make_ahead(setup, self._model), SpeculatorEnd(listener, hello.vocab))


def run_service(settings: Settings, address: str) -> NoReturn:
    with closing(Listener(address)) as listener:
        service = Service(settings)
        logger.info("Listening on %s", listener.address)
        while True:
            hello = listener.accept()
            with worker.reporting_failure(listener):
                service.draft_for(hello, listener)
