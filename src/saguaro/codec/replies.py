"""What a protocol's reply must be able to do. Whole and streamed replies are made from the same updates."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from saguaro.chat.blocks import Event
from saguaro.chat.parser import ReplyParser
from saguaro.chat.reading import Reading
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.engine.input_processor import Request
from saguaro.engine.stepper import Update


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt
    output: int


class Reply(ABC):
    """The methods of a stream give its frames as text."""

    STREAM_TYPE = "text/event-stream"

    def __init__(self, requests: list[Request], streams: bool | None, is_silent: bool = False) -> None:
        """The engine always makes a token. A silent reply, to a request that wants none, leaves it out."""
        self.requests = requests
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        self.streams = bool(streams)
        self.is_silent = is_silent

    def usage(self) -> Usage:
        firsts = [request.sequences[0] for request in self.requests]
        return Usage(
            prompt=sum(len(first.prompt) for first in firsts),
            cached=sum(first.cached for first in firsts),
            output=0
            if self.is_silent
            else sum(len(sequence.tokens) - len(sequence.prompt) for sequence in self.sequences),
        )

    @abstractmethod
    def whole(self, updates: list[Update]) -> Object:
        """From one update for each sequence."""

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def frames(self, update: Update) -> Iterable[str]: ...

    def is_costly(self, update: Update) -> bool:
        """Whether its frames take so long to make that the event loop should not wait."""
        return False

    @abstractmethod
    def keep_alive(self) -> str:
        """Tells a client that waits that the server is still at work."""

    @abstractmethod
    def closing(self) -> Iterable[str]: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> Iterable[str]:
        """Ends a stream in place of `closing`."""


class BlockReply(Reply):
    """The reply to a request of one sample, told in the events of its blocks."""

    def __init__(self, request: Request, streams: bool | None, is_silent: bool = False) -> None:
        super().__init__([request], streams, is_silent)
        [self.sequence] = request.sequences
        self._parser = ReplyParser(request.reading or Reading(is_raw=True))
        self.blocks = self._parser.blocks

    @property
    def is_cut_short(self) -> bool:
        return self.sequence.finish_reason == "length"

    def whole(self, updates: list[Update]) -> Object:
        [update] = updates
        self._read(update)
        return self.result()

    def frames(self, update: Update) -> Iterator[str]:
        for event in self._read(update):
            yield from self.tell(event)

    def _read(self, update: Update) -> list[Event]:
        return [] if self.is_silent else self._parser.feed(update.text, update.finished)

    @abstractmethod
    def result(self) -> Object:
        """The whole reply, once its blocks are complete."""

    @abstractmethod
    def tell(self, event: Event) -> Iterable[str]: ...


def typed_event(content: Object) -> str:
    """A server-sent event that is named after its type."""
    return f"event: {content['type']}\ndata: {compact(content)}\n\n"


def compact(content: Any) -> str:
    """ASCII only, so that it can quote a lone surrogate from a request."""
    # Unlike dumps, dump lets other threads run meanwhile. A large reply would otherwise hold up every stream.
    text = io.StringIO()
    json.dump(content, text, allow_nan=False, separators=(",", ":"))
    return text.getvalue()


def with_members(encoded: str, members: str) -> str:
    """Adds members, such as `"a":1`, to an object in JSON. What is long and sent often is then encoded only once."""
    return f"{encoded[:-1]},{members}}}"
