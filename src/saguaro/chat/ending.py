"""Ends a chat's reply at a stop string in its answer, or after its one call."""

from collections.abc import Sequence

from saguaro.chat.parser import ReplyParser
from saguaro.chat.reading import Reading
from saguaro.text.stops import Cut, Ending, StopStrings


def endings(reading: Reading, stops: Sequence[str], keep_stop: bool) -> list[Ending]:
    """Stops apply to the answer alone. But one that spells a mark, such as </think>, can only be meant for that."""
    marks = [stop for stop in stops if any(tag in stop for tag in reading.tags)]
    plain = [stop for stop in stops if stop not in marks]
    chosen: list[Ending] = [StopStrings(marks, keep_stop)]
    if plain or reading.one_call:
        chosen.append(_ReplyEnding(reading, StopStrings(plain, keep_stop)))
    return chosen


class _ReplyEnding:
    def __init__(self, reading: Reading, stops: StopStrings) -> None:
        self._parser = ReplyParser(reading)
        self._one_call = reading.one_call
        self._stops = stops
        self._fed = 0
        self.settled = 0

    def find(self, text: str, last: bool) -> Cut | None:
        parser = self._parser
        parser.feed(text[self._fed :], last)
        self._fed = len(text)
        # A malformed call turns into answer text afterwards. What of it has been let go cannot be taken back.
        unsettled = range(max(parser.answer.start, self.settled), parser.answer.stop)
        if unsettled and (cut := self._stops.find_within(text, unsettled)):
            return cut
        if self._one_call and parser.call_ends:
            return Cut(parser.call_ends[0], None)
        if parser.position > parser.answer.stop:
            self.settled = parser.position
        elif unsettled:
            self.settled = self._stops.settled
        return None
