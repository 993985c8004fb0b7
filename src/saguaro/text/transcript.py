"""A sequence's text as it grows a token at a time, up to the first ending."""

from collections.abc import Callable, Sequence

from saguaro.text.stops import Cut, Ending

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# How many of the prompt's tokens may be decoded ahead of the first new one.
_CONTEXT_SIZES = (4, 5, 6, 7, 32, 33, 34, 35)
# Every token decodes the window again, so a run of tokens without text, or of broken bytes, must not fill it.
_LONGEST_WINDOW, _KEPT_WINDOW = 64, 16


class Transcript:
    """A token's text depends on its neighbours, so each is decoded at the end of a short *window* of recent tokens.

    Whatever that adds to the window's text, in whole characters, is appended to `text`.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int], endings: Sequence[Ending] = ()) -> None:
        """The text continues the prompt's. Without a prompt it starts afresh, as a chat's reply does."""
        self._decode = decode
        self._endings = endings
        self._window = _context(decode, prompt)
        self._taken_chars = len(decode(self._window))  # of the window's text, those already accounted for
        self._whole_tokens = len(self._window)  # the window's length when it last ended on a whole character
        self._closed = False
        self.text = ""
        self.starts: list[int] = []  # where in the text each token began

    @property
    def settled(self) -> int:
        """The length of the text that no later ending can take back."""
        if self._closed:
            return len(self.text)
        return min((ending.settled for ending in self._endings), default=len(self.text))

    def push(self, token: int, may_stop: bool = True) -> Cut | None:
        """Adds a token. If that completes an ending, cuts the text there."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        self.starts.append(len(self.text))
        self.text += complete[self._taken_chars :]
        self._taken_chars = max(self._taken_chars, len(complete))
        if complete == decoded:
            # The tokens since the last whole character become the new window, unless they have no text.
            recent = self._window[self._whole_tokens :]
            if context := self._decode(recent):
                self._window = recent
                self._taken_chars = len(context)
            self._whole_tokens = len(self._window)
        if len(self._window) > _LONGEST_WINDOW:
            self._shorten(decoded)
        return self._cut(may_stop, last=False)

    def close(self, may_stop: bool = False) -> Cut | None:
        """Ends the text, with the bytes of an unfinished character as a whole decode shows them."""
        if self._closed:
            return None
        self.text += self._decode(self._window)[self._taken_chars :]
        self._closed = True
        return self._cut(may_stop, last=True)

    def _shorten(self, decoded: str) -> None:
        """Drops a token without text, or else the start of a run of bytes that can no longer become characters."""
        if self._decode(self._window[-1:]) == "" and self._decode(self._window[:-1]) == decoded:
            self._window.pop()
            self._whole_tokens = min(self._whole_tokens, len(self._window))
            return
        recent = self._window[-_KEPT_WINDOW:]
        ending = self._decode(recent)
        if ending and decoded.endswith(ending):
            dropped = len(decoded) - len(ending)
            self.text += decoded[self._taken_chars : dropped]
            self._window = recent
            self._taken_chars = max(0, self._taken_chars - dropped)
            self._whole_tokens = 0

    def _cut(self, may_stop: bool, last: bool) -> Cut | None:
        cuts = [cut for ending in self._endings if (cut := ending.find(self.text, last))]
        if not (cuts and may_stop):
            return None
        first = min(cuts, key=lambda cut: cut.length)
        self.text = self.text[: first.length]
        self._closed = True
        return first


def _context(decode: Decode, prompt: Sequence[int]) -> list[int]:
    """Some decoders drop a space at the start of their input, so the context has to be text, in whole characters."""
    for size in _CONTEXT_SIZES:
        window = list(prompt[-size:])
        text = decode(window)
        if text and not text.endswith(_INCOMPLETE):
            return window
    return []
