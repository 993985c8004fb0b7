"""Reads the user's next message. On a terminal, lines that are pasted together are one message."""

import contextlib
import re
import select
import sys
import termios
import tty

from saguaro.cli import output
from saguaro.text.files import decode_text

# A path such as /usr/bin has a second slash, and so is no command.
COMMAND = re.compile(r"(/[\w?!.-]*)(?:\s+(.*))?", re.DOTALL)
# The lines of a paste follow one another sooner than this, and nobody types so fast.
_PASTE_GAP_S = 0.05


def read_message() -> str:
    """The end of the input reads as /exit."""
    try:
        text = _from_terminal() if sys.stdin.isatty() else input()
    except EOFError:
        return "/exit"
    text = decode_text(text.encode(errors="surrogateescape"), "the message")
    # Pasted code keeps the indentation of its first line.
    return text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()


def _from_terminal() -> str:
    with contextlib.suppress(ImportError):
        import readline  # importing it gives input() line editing

        if "libedit" not in (readline.__doc__ or ""):
            # The terminal then marks a paste, which waits for Enter as a whole. Python turns this off.
            readline.parse_and_bind("set enable-bracketed-paste on")
    lines = []
    try:
        lines.append(input("> "))
        # Not every terminal marks a paste, and none does while the model is answering.
        while not COMMAND.fullmatch(lines[0].strip()) and _is_more_waiting():
            lines.append(input(". "))
    except KeyboardInterrupt:
        output.note("\nCtrl-D leaves.")
        return ""
    except EOFError:
        if not lines:
            raise
    return "\n".join(lines)


def _is_more_waiting() -> bool:
    """The terminal is asked for single characters, since the last line of a paste may have no line feed."""
    usual = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        return bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
