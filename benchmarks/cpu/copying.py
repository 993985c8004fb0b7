"""A model with no draft and no settings against plain decoding: on chats, and then on edits of code."""

import argparse
import json
from pathlib import Path
from statistics import fmean, median

from benchmarks.edits import edit_requests
from saguaro import SamplingParams
from saguaro.bench.contestants import Local
from saguaro.bench.race import race
from saguaro.chat.template import Chat
from saguaro.config import Settings
from saguaro.launch.assembly import assemble
from saguaro.launch.models import ModelCache
from saguaro.prompt_files.reader import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="two of each file are used")
    options = parser.parse_args()
    chats = [str(text) for file in options.prompts for text in read_prompts(file)[:2]]
    model_cache: ModelCache = {}
    with (
        assemble(Settings(options.model, mode="ar", quantization=options.quantization), model_cache) as plain,
        assemble(Settings(options.model, quantization=options.quantization), model_cache) as automatic,
    ):
        contestants = [Local("ar", plain), Local("auto", automatic)]
        for workload, texts, tokens in (("chats", chats, 48), ("edits", edit_requests()[:5], 96)):
            groups = [
                [Chat([{"role": "user", "content": text}], variables={"enable_thinking": False})] for text in texts
            ]
            theirs, ours = race(contestants, groups, SamplingParams(temperature=0, max_tokens=tokens)).values()
            if [run.texts for run in ours] != [run.texts for run in theirs]:
                raise SystemExit("the two did not give the same text")
            speeds = [median(run.decode_speed for run in runs) for runs in (theirs, ours)]
            figures = {"ar": speeds[0], "auto": speeds[1], "ratio": speeds[1] / speeds[0]}
            figures["tokens_per_round"] = fmean(run.stats[0].tokens_per_round for run in ours)
            print(json.dumps({"workload": workload} | {key: round(own, 2) for key, own in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
