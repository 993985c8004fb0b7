"""The speculator's loop: reply first, and draft ahead until the next message interrupts.

It is the far end of remote.py, and runs in a child process, in a thread or on another host. It looks for a message
between any two draft steps, so an outcome waits for one step at most.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from saguaro.errors import SaguaroError
from saguaro.models.aux_states import HALF_BYTES
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.drafter import PREFILL_CHUNK
from saguaro.speculation.messages import DraftStep, Open, States
from saguaro.speculation.proposal import Proposal
from saguaro.transport.channel import ChannelClosed, WorkerChannel
from saguaro.transport.messages import Close, Closed, Failed, Propose, Proposed, Ready, ToSpeculator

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


class _Inbox:
    """Looks one message ahead."""

    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self._next: ToSpeculator | None = None

    def has_message(self) -> bool:
        if self._next is None:
            self._next = self._channel.receive(0)
        return self._next is not None

    def take(self) -> ToSpeculator:
        """Sleeps until there is one."""
        message, self._next = self._next, None
        while message is None:
            message = self._channel.receive(None)
        return message


def serve(speculator: AheadSpeculator, channel: WorkerChannel) -> NoReturn:
    """Runs until the channel closes."""
    channel.send(Ready(_warm_up(speculator), speculator.search_space, speculator.proposer.primary.aux_layers))
    inbox = _Inbox(channel)
    while True:
        handle(speculator, channel, inbox.take(), inbox.has_message)


def handle(
    speculator: AheadSpeculator, channel: WorkerChannel, message: ToSpeculator, is_interrupted: Callable[[], bool]
) -> None:
    """Acts on a message, and then drafts ahead."""
    proposer, primary = speculator.proposer, speculator.proposer.primary
    match message:
        case Open():
            proposer.open(message)
            speculator.draft_ahead(is_interrupted)
        case Close():
            proposer.close(message.sequence)
            channel.send(Closed(primary.held_pages()))
            speculator.draft_ahead(is_interrupted)
        case Propose(round=round):

            def send(proposals: list[Proposal]) -> None:
                report = proposer.take_report()
                channel.send(Proposed(round, proposals, report, primary.held_pages(), primary.wanted_states()))

            primary.give_states(message.states)
            speculator.run_round(message.requests, message.params, message.other_rows, send, is_interrupted)


def _warm_up(speculator: AheadSpeculator) -> list[DraftStep]:
    """Drafts ahead for a made-up prompt, and returns the steps. They include whatever a first use has to set up."""
    proposer, primary = speculator.proposer, speculator.proposer.primary
    prompt = [0] * (speculator.prefill_tokens + PREFILL_CHUNK // 2)
    proposer.open(Open(-1, prompt, [], ResolvedSamplingParams(temperature=1.0, top_p=0.9), TreeConfig.chain(1)))
    for number, start in primary.wanted_states().items():
        blank = bytes((len(prompt) - 1 - start) * primary.aux_width * HALF_BYTES)
        primary.give_states([States(number, start, blank)])
    speculator.draft_ahead(is_interrupted=lambda: False)
    proposer.close(-1)
    return proposer.take_report().steps
