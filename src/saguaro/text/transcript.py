"""A sequence's text as it grows a token at a time, up to the first stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Tokens decoded ahead of a new one: some decoders treat the start of their input specially.
_CONTEXT = 4


class Transcript:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._keep_stop = keep_stop
        self._window = list(prompt[-_CONTEXT:])
        if _INCOMPLETE in decode(self._window):
            self._window = []
        self._taken = len(decode(self._window))  # characters of the window that are accounted for
        self._clean = len(self._window)  # tokens in the window when it last ended on a whole character
        self._closed = False
        self.text = ""
        self.starts: list[int] = []  # where in the text each token began

    @property
    def settled(self) -> int:
        """The length of the text that no later stop string can take back."""
        if self._closed:
            return len(self.text)
        pending = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(self.text) + 1))
            if self.text[-size] == stop[0] and self.text.endswith(stop[:size])
        )
        return len(self.text) - max(pending, default=0)

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Adds a token. If that completes a stop string, cuts the text there and returns the string."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        old = len(self.text)
        self.starts.append(old)
        self.text += complete[self._taken :]
        self._taken = max(self._taken, len(complete))
        if complete == decoded:
            # What came since the last whole character is the next token's context, unless it is no text.
            recent = self._window[self._clean :]
            if context := self._decode(recent):
                self._window, self._taken = recent, len(context)
            self._clean = len(self._window)
        return self._cut(old) if may_stop else None

    def close(self) -> None:
        """Ends the text, with the bytes of an unfinished character as a whole decode shows them."""
        if not self._closed:
            self.text += self._decode(self._window)[self._taken :]
            self._closed = True

    def _cut(self, old: int) -> str | None:
        found = [(self.text.find(stop, max(0, old + 1 - len(stop))), len(stop), stop) for stop in self._stops]
        start, size, stop = min((match for match in found if match[0] >= 0), default=(0, 0, ""))
        if not stop:
            return None
        self.text = self.text[: start + size * self._keep_stop]
        self._closed = True
        return stop
