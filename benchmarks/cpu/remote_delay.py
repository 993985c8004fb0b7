"""Speed against the delay to a remote speculator. Each side has one core, and a relay on loopback adds the delay."""

import argparse
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, closing
from statistics import median

from benchmarks.cpu.delay_line import DelayLine
from saguaro import LLM, SamplingParams
from saguaro.transport.network import SECRET_VARIABLE

QUESTIONS = ("Why is the sky blue?", "Write a Python function that merges two sorted lists.", "What is 17 times 23?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--round-trip-ms", type=float, nargs="+", default=[0, 5, 50])
    options = parser.parse_args()

    os.environ[SECRET_VARIABLE] = secrets.token_hex(16)
    ours, theirs = sorted(os.sched_getaffinity(0))[:2]
    command = [sys.executable, "-m", "saguaro", "speculator", options.draft, "--listen", "127.0.0.1:0"]
    speeds: dict[float | None, list[float]] = {delay: [] for delay in (None, *options.round_trip_ms)}
    with ExitStack() as stack:
        os.sched_setaffinity(0, [theirs])
        service = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(service.kill)
        address = next(line for line in service.stderr or () if line.startswith("Listening")).split()[-1]
        line = stack.enter_context(closing(DelayLine(address)))
        os.sched_setaffinity(0, [ours])
        llm = stack.enter_context(LLM(options.model, speculator=line.address, mode="ssd"))
        for question in QUESTIONS:
            texts = set()
            for delay, own in speeds.items():
                line.round_trip_s = (delay or 0) / 1000
                params = SamplingParams(
                    temperature=0, max_tokens=48, min_tokens=48, lookahead=0 if delay is None else None
                )
                [result] = llm.chat([{"role": "user", "content": question}], params)
                own.append(result.stats.tokens_per_second)
                texts.add(result.outputs[0].text)
            assert len(texts) == 1
    for delay, own in speeds.items():
        print(f"{'no draft' if delay is None else f'{delay:g} ms':>8}: {median(own):.1f} tokens/s")


if __name__ == "__main__":
    main()
