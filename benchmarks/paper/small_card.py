"""Models that are larger than a card of 12 GB, in simulated model time.

    python -m benchmarks.paper.small_card build/studies/scores-0.0.json

The real engine replays texts that the studies have recorded. Its stand-in models take the times that `saguaro plan`
estimates for each layout, on an RTX 4070 beside eight cores with 80 GB/s.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.gpu.shapes import describe
from benchmarks.gpu.sizes import FULL
from benchmarks.paper import paced
from saguaro.checkpoints.sources import open_model
from saguaro.cli.plan_layouts import described_options
from saguaro.config import Settings
from saguaro.machine.device import device_of
from saguaro.policy.cards import CARDS, Host
from saguaro.text.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that has it")
    options = parser.parse_args()
    tokenizer = Tokenizer.load(open_model(options.tokenizer).location)
    for pair in FULL.split_pairs:
        with tempfile.TemporaryDirectory() as root:
            target, draft = (describe(name, Path(root), "bfloat16", max_positions=32768) for name in pair)
            alone, *others = described_options(Settings(target, draft, quantization="int4"), CARDS["rtx4070"], Host())
        runs = [(alone, "ar"), *((option, mode) for option in others for mode in option.speeds if mode != "ar")]
        for option, mode in runs:
            drafter = "rollouts" if device_of(option.devices.draft).is_accelerator else "steps"
            [point] = paced.measure(options.recording, tokenizer, [1], drafter, given_costs=option.costs, mode=mode)
            layout = {"model": pair[0], "on_cpu": str(option.fit.split), "draft_on": option.devices.draft}
            print(json.dumps(layout | point | {"predicted": option.speeds[mode]}), flush=True)


if __name__ == "__main__":
    main()
