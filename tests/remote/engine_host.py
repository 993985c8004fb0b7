"""An engine that stays up in its own network namespace. For each delay that it reads, it decodes and reports."""

import json
import sys

from benchmarks.cpu.delay_line import DelayLine
from saguaro import LLM, SamplingParams

PROMPT, PARAMS = "over the wire", SamplingParams(seed=2, max_tokens=40, ignore_eos=True)

if __name__ == "__main__":
    line = DelayLine(sys.argv[2])
    with LLM(sys.argv[1], speculator=line.address, mode="ssd", lookahead=3) as llm:
        for request in sys.stdin:
            line.round_trip_s = float(request)
            stream = llm.stream(PROMPT, PARAMS)
            text = next(stream)
            print("started", flush=True)
            text += "".join(stream)
            report = [text, stream.result.stats.tokens_per_round, b"Propose" in line.carried]
            print(json.dumps(report), flush=True)
