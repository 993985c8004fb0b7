"""Checks the CUDA back end, and then times it on random weights in real models' shapes.

Model time is real. Acceptance is not: it replays a pattern recorded from SmolLM2.
Each stage writes STAGE.jsonl and STAGE.log to the output folder. The exit status is 1 if any stage failed.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu.schedule import SHARES, run_stages


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(SHARES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the output folder (%(default)s)")
    parser.add_argument("--minutes", type=float, default=15, help="the time limit of the whole run (%(default)s)")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark on a CPU; its times mean nothing")
    options = parser.parse_args()
    for name in options.stages:
        if name not in SHARES:
            parser.error(f"there is no stage {name!r}; choose from {', '.join(SHARES)}")
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    return options


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def main() -> None:
    options = parse_options()
    stages = [name for name in SHARES if name in options.stages or not options.stages]
    if not options.tiny and stages != ["cores"] and not has_gpu():
        raise SystemExit("torch sees no CUDA GPU; --tiny and the stage 'cores' run without one")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"cannot make the output folder {options.out}: {error.strerror}") from None
    # A request to end then unwinds like Ctrl-C, which also ends the running stage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        has_passed = run_stages(stages, options.out.resolve(), 60 * options.minutes, options.tiny)
    except KeyboardInterrupt:
        raise SystemExit(f"Interrupted. The rows so far are in {options.out}.") from None
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
