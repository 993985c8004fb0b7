"""The speculator's loop: reply first, and draft ahead until the next message interrupts."""

from saguaro.sampling.state import Rules
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.channel import Channel, ChannelClosed
from saguaro.speculation.messages import Close, DraftStep, Open, Propose, Ready, Reply, ToSpeculator
from saguaro.speculation.workbench import CHUNK


def serve(speculator: AheadSpeculator, channel: Channel) -> None:
    """Runs until the channel closes."""
    channel.send(Ready(_rehearse(speculator)))
    busy = False
    try:
        while True:
            message = channel.receive(0 if busy else None)
            if message is None:
                busy = speculator.work()
            else:
                handle(speculator, channel, message)
                busy = True
    except ChannelClosed:
        return


def handle(speculator: AheadSpeculator, channel: Channel, message: ToSpeculator) -> None:
    match message:
        case Open():
            speculator.open(message)
        case Close():
            speculator.close(message.sequence)
        case Propose():
            proposals = speculator.propose(message.asks, message.pace)
            channel.send(Reply(message.round, proposals, speculator.take_steps()))
            # Every round gets these two steps, however soon the outcome comes: hits then do not
            # depend on timing, and a new prompt is read even beside a busy batch.
            speculator.plan()
            speculator.catch_up()


def _rehearse(speculator: AheadSpeculator) -> list[DraftStep]:
    """Drafts ahead for a made-up prompt, which also warms the draft up."""
    speculator.open(Open(-1, [0] * (CHUNK - 1), [], Rules(), lookahead=1))
    while speculator.work():
        pass
    speculator.close(-1)
    return speculator.take_steps()
