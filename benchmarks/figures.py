"""Regenerates every figure and plot in the docs, which takes about four hours on two cores.

    python -m benchmarks.figures --prompts FILES --gguf FOLDER --llama-cpp ENV --ik SERVER

Each figure's commands and output go to a file in --out, and the plots to docs/plots. A figure whose file is there is
skipped, so an interrupted run goes on where it stopped. Nothing else should run on the machine meanwhile.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.figure_commands import Inputs, figures


def run(commands: list[str], path: Path) -> bool:
    """The output gets its name only if every command succeeds."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("w", buffering=1) as output:
        for command in commands:
            print(f"$ python -m {command}", file=output)
            done = subprocess.run([sys.executable, "-m", *shlex.split(command)], stdout=output, stderr=output)
            if done.returncode:
                print(f"It failed; see {unfinished}", flush=True)
                return False
    unfinished.rename(path)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", nargs="+", default=["FILES"], help="GSM8K, HumanEval, MT-Bench and Self-Instruct")
    parser.add_argument("--gguf", default="FOLDER", help="with files named like SmolLM2-1.7B-Instruct-Q4_K_M.gguf")
    parser.add_argument("--llama-cpp", default="ENV", help="an environment with llama-cpp-python and llama-server")
    parser.add_argument("--ik", default="SERVER", help="ik_llama.cpp's llama-server")
    parser.add_argument("--out", type=Path, default=Path("build/figures"))
    parser.add_argument("--only", nargs="+", help="the names of some figures")
    parser.add_argument("--list", action="store_true", help="print each figure's commands, and run none")
    options = parser.parse_args()
    inputs = Inputs(options.prompts, options.gguf, options.llama_cpp, options.ik, options.out)
    known = figures(inputs)
    names = options.only or list(known)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no figure {unknown[0]}; the names are {', '.join(known)}")

    if options.list:
        for name in names:
            print(name, *(f"python -m {command}" for command in known[name]), sep="\n    ")
        return
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        if not (path := options.out / f"{name}.txt").exists():
            print(f"Running {name}", flush=True)
            if not run(known[name], path):
                failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
