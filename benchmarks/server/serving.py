"""Runs `saguaro serve` as a child, for the benchmarks that need a server in a process of its own."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def running_server(arguments: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    """Yields its URL, on a free port of loopback, and its process."""
    command = [sys.executable, "-m", "saguaro", "serve", *arguments, "--port", "0", "--no-log-requests"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (found := re.search(r"Serving .* on (\S+)", Path(log.name).read_text())):
                if server.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield found[1], psutil.Process(server.pid)
        finally:
            server.kill()
