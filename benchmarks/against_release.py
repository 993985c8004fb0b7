"""Times this checkout against another installation of Saguaro, with no settings but the precision.

Each runs in a process of its own, through the public API. They take turns on the same prompts.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from saguaro.bench.report import ratio_of_medians
from saguaro.text.prompt_file import read_prompts

_WORKER = """
import json, sys
from saguaro import LLM, SamplingParams
options = json.loads(sys.argv[1])
params = SamplingParams(temperature=0, max_tokens=options["tokens"], min_tokens=options["tokens"])
with LLM(**options["settings"]) as llm:
    for line in sys.stdin:
        results = llm.chat([[{"role": "user", "content": prompt}] for prompt in json.loads(line)], params)
        stats = [result.stats for result in results]
        seconds = max(one.ttft_s + one.decode_s for one in stats) - min(one.ttft_s for one in stats)
        speed = sum(one.decoded_tokens for one in stats) / seconds
        print(json.dumps([speed, [result.outputs[0].token_ids for result in results]]), flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the interpreter of the other installation")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="taken from in turn")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    prompts = [prompt for row in zip(*map(read_prompts, options.prompts), strict=False) for prompt in row]
    prompts = [prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in prompts]
    settings = {"model": options.model, "draft": options.draft, "quantization": options.quantization}
    command = ["-c", _WORKER, json.dumps({"settings": settings, "tokens": options.tokens})]

    def run(worker: subprocess.Popen[str], batch: list[str]) -> tuple[float, list[list[int]]]:
        print(json.dumps(batch), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    with ExitStack() as stack:
        workers, speeds = [], ([], [])
        for python in (sys.executable, options.python):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers.append(stack.enter_context(subprocess.Popen([python, *command], text=True, **pipes)))
            run(workers[-1], ["Warm up."])
        for turn in range(options.turns):
            batch, texts = prompts[turn * options.concurrency :][: options.concurrency], []
            for side in (turn % 2, 1 - turn % 2):
                speed, tokens = run(workers[side], batch)
                speeds[side].append(speed)
                texts.append(tokens)
            if texts[0] != texts[1]:
                raise SystemExit("the two gave different tokens")
    ours, theirs = map(median, speeds)
    ratio, low, high = ratio_of_medians(*speeds)
    print(f"ours {ours:.1f}, theirs {theirs:.1f} tokens/s: {ratio:.2f}x ({low:.2f}-{high:.2f})")
    print("by turn:", *(f"{a / b:.2f}" for a, b in zip(*speeds, strict=True)))


if __name__ == "__main__":
    main()
