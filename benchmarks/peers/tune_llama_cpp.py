"""Finds llama.cpp's fastest setting for a model, so that a comparison is with its best.

It tries plain decoding, and each draft at 2, 3 and 5 tokens ahead with a least probability of 0 and 0.6. Run it with
flash attention on and off, and for ik_llama.cpp with and without -rtr.
"""

import argparse
import itertools
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import geometric_mean

import httpx

from saguaro import SaguaroError, SamplingParams
from saguaro.bench.contestants import Peer
from saguaro.bench.race import race
from saguaro.chat.template import Chat
from saguaro.prompt_files.reader import read_prompts

_DRAFT = "--spec-type draft-simple --spec-draft-n-max {ahead} --spec-draft-p-min {least}"
_IK_DRAFT = "--spec-type draft:n_max={ahead},p_min={least}"


def start(command: list[str], name: str, stack: ExitStack, reuse_prompts: bool = False) -> Peer:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    server = stack.enter_context(
        subprocess.Popen([*command, *address], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    )
    stack.callback(server.kill)
    client = stack.enter_context(httpx.Client(timeout=3600))
    while server.poll() is None:
        with suppress(SaguaroError):
            return Peer(name, f"http://127.0.0.1:{port}", client, reuse_prompts)
        time.sleep(0.05)
    raise SystemExit(f"this did not start: {shlex.join(command)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="llama-server, built for this CPU, with any flags")
    parser.add_argument("--ik", action="store_true", help="the server is that of ik_llama.cpp")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("drafts", nargs="+", help="GGUF files")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="the first of each file is used")
    parser.add_argument("--threads", default="2")
    options = parser.parse_args()

    spelling = _IK_DRAFT if options.ik else _DRAFT
    settings: list[list[str]] = [[]] + [
        ["-md", draft, *spelling.format(ahead=ahead, least=least).split()]
        for draft, ahead, least in itertools.product(options.drafts, (2, 3, 5), (0.0, 0.6))
    ]
    common = [*shlex.split(options.server), "-m", options.model, "-t", options.threads, "-c", "512", "-np", "1"]
    groups = [[Chat([{"role": "user", "content": read_prompts(file)[0]}])] for file in options.prompts]
    with ExitStack() as stack:
        peers = [start(common + flags, shlex.join(flags) or "plain", stack) for flags in settings]
        runs = race(peers, groups, SamplingParams(temperature=0, max_tokens=48))
    speeds = {peer.name: geometric_mean(run.decode_speed for run in runs[peer]) for peer in peers}
    for name in sorted(speeds, key=speeds.__getitem__, reverse=True):
        print(f"{speeds[name]:6.2f} tokens/s  {name}")


if __name__ == "__main__":
    main()
