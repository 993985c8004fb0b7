"""Text that is piped or pasted reaches the model whole."""

import os
import pty
import select
import subprocess
import sys

import pytest

ECHO_MESSAGES = """
from saguaro.cli.chat_input import read_message
while (message := read_message()) != "/exit":
    print("got", ascii(message), flush=True)
"""


@pytest.mark.parametrize(
    ("piped", "prompt"), [(b"some\r\ntext\r\n", "some\ntext\n\nWhy?"), (b"", "Why?"), (b"\n", "Why?")]
)
def test_piped_text_comes_before_the_argument(saguaro, target, asked, piped, prompt):
    assert saguaro("generate", target, "Why?", "--max-tokens", 1, stdin=piped)[0] == 0
    assert asked == [f"[user]{prompt}"]


def test_a_pipe_is_not_read_without_end(saguaro, target):
    code, _, errors = saguaro("generate", target, "Why?", stdin=b"y\n" * (33 << 20))
    assert (code, "more than 64 MiB" in errors) == (1, True)


def test_pasted_lines_are_one_message():
    keyboard, terminal = pty.openpty()
    place = {"stdin": terminal, "stdout": terminal, "env": os.environ | {"TERM": "xterm"}}

    def shown_until(mark):
        shown = b""
        while mark not in shown:
            assert select.select([keyboard], [], [], 60)[0], shown
            shown += os.read(keyboard, 1)
        return shown

    with subprocess.Popen([sys.executable, "-c", ECHO_MESSAGES], **place) as process:
        try:
            for keys, message in [
                (b"  a\r\r\tb\rc\r", "  a\n\n\tb\nc"),
                (b"\x1b[200~a\rb\r\x1b[201~and this\r", "a\nb\nand this"),
                (b"alone\r", "alone"),
            ]:
                shown_until(b"> ")
                os.write(keyboard, keys)
                shown_until(b"got ")
                assert shown_until(b"\n").strip().decode() == ascii(message)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
