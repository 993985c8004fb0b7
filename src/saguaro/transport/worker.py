"""The speculator's loop: reply first, and draft ahead until the next message interrupts.

It is the far end of remote.py, and runs in a child process, in a thread or on another host. It looks for a message
between any two draft steps, so an outcome waits for one step at most.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from saguaro.errors import SaguaroError
from saguaro.models.aux_states import HALF_BYTES
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.messages import (
    Close,
    Closed,
    DraftParams,
    DraftStep,
    Failed,
    Open,
    Propose,
    Proposed,
    Ready,
    States,
    ToSpeculator,
)
from saguaro.speculation.proposer import CHUNK
from saguaro.theory.trees import TreeConfig
from saguaro.transport.channel import ChannelClosed, WorkerChannel

logger = logging.getLogger(__name__)


@contextmanager
def reporting_failure(channel: WorkerChannel) -> Iterator[None]:
    """Whatever goes wrong inside becomes the channel's last message."""
    try:
        yield
    except ChannelClosed:
        pass
    except SaguaroError as error:
        channel.send(Failed(str(error)))
    except Exception as error:
        logger.exception("The speculator failed.")
        channel.send(Failed(f"{type(error).__name__}: {error}"))


def serve(speculator: AheadSpeculator, channel: WorkerChannel) -> NoReturn:
    """Runs until the channel closes."""
    channel.send(Ready(_warm_up(speculator), speculator.search_space, speculator.primary.aux_layers))
    may_have_work = False
    while True:
        # With nothing left to draft, it sleeps until the next message.
        message = channel.receive(0 if may_have_work else None)
        if message is None:
            may_have_work = speculator.work()
        else:
            handle(speculator, channel, message)
            may_have_work = True


def handle(speculator: AheadSpeculator, channel: WorkerChannel, message: ToSpeculator) -> None:
    match message:
        case Open():
            speculator.open(message)
        case Close():
            speculator.close(message.sequence)
            channel.send(Closed(speculator.poll().held_pages))
        case Propose():
            proposals = speculator.propose(message.requests, message.params, message.other_rows, message.states)
            report = speculator.take_report()
            held_pages = speculator.poll().held_pages
            channel.send(Proposed(message.round, proposals, report, held_pages, speculator.wanted_states()))
            # Every round gets these two steps, however soon the outcome comes: hits then do not
            # depend on timing, and a new prompt is read even beside a busy batch.
            speculator.plan()
            speculator.catch_up()


def _warm_up(speculator: AheadSpeculator) -> list[DraftStep]:
    """Drafts ahead for a made-up prompt, and returns the steps. They include whatever a first use has to set up."""
    prompt = [0] * (speculator.prefill_tokens + CHUNK // 2)
    speculator.open(Open(-1, prompt, [], ResolvedSamplingParams(temperature=1.0, top_p=0.9), TreeConfig.chain(1)))
    for number, start in speculator.wanted_states().items():
        blank = bytes((len(prompt) - 1 - start) * speculator.primary.state_width * HALF_BYTES)
        speculator.propose([], DraftParams(), states=[States(number, start, blank)])
    while speculator.work():
        pass
    speculator.close(-1)
    return speculator.take_report().steps
