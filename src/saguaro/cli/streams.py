"""Standard output and standard error, made safe against a full disk for whoever writes to them."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from saguaro.errors import SaguaroError


class _Guarded:
    """A stream that hands the error of a failed write to `on_failure`."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_failure = on_failure

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_failure(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_failure(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Inside, output that cannot be written is an error. A message that cannot is dropped, and the work goes on."""
    with open(os.devnull, "w") as nowhere:
        # Either is None if the command was started with it closed.
        output = sys.stdout or nowhere
        messages = sys.stderr or nowhere
        if isinstance(output, io.TextIOWrapper):
            # A model may write what the terminal's encoding lacks. A pipe or a file gets it all.
            output.reconfigure(encoding=None if output.isatty() else "utf-8", errors="replace")
        try:
            with (
                contextlib.redirect_stdout(cast(TextIO, _Guarded(output, _refuse))),
                contextlib.redirect_stderr(cast(TextIO, _Guarded(messages, lambda error: None))),
            ):
                yield
        finally:
            _drop_unwritten(output, nowhere)
            _drop_unwritten(messages, nowhere)


def _refuse(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise error  # the reader has seen enough, and Typer ends the command without a word
    raise SaguaroError(f"cannot write standard output: {error.strerror}") from None


def _drop_unwritten(stream: TextIO, nowhere: TextIO) -> None:
    """Python would try it again as it exits, complain, and change the exit status."""
    try:
        stream.flush()
    except OSError:
        os.dup2(nowhere.fileno(), stream.fileno())
