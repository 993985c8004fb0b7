"""Keeps text from driving a terminal, whose control codes could set the title, fill the clipboard or hide lines."""

import logging
import re
import sys
from typing import TextIO

_CONTROL = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f"  # C0 and DEL, but for tab and line feed
    "\x80-\x9f"  # C1, where one character stands for ESC and another
    "\u202a-\u202e\u2066-\u2069"  # these reorder the text around them
    "]"
)


def is_terminal(stream: TextIO) -> bool:
    # While Rich shows a progress bar it stands in for the stream, and may deny being a terminal.
    return getattr(stream, "rich_proxied_file", stream).isatty()


def fit_for(stream: TextIO, text: str) -> str:
    """A terminal gets control codes spelt out, as JSON spells them. A pipe or a file gets the exact text."""
    if not is_terminal(stream):
        return text
    return _CONTROL.sub(lambda code: f"\\u{ord(code[0]):04x}", text.replace("\r\n", "\n"))


class LogFormatter(logging.Formatter):
    """For standard error. A message may quote a user's file or a model's."""

    def format(self, record: logging.LogRecord) -> str:
        return fit_for(sys.stderr, super().format(record))


def log_to_standard_error(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    logger = logging.getLogger("saguaro")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
