"""The share of a round that is spent outside the native kernels."""

import argparse
import time
from typing import Any

from saguaro import LLM, SamplingParams
from saguaro.ops import _native


class Stopwatch:
    """Wraps the native entry points. Its own cost counts as outside them."""

    def __init__(self) -> None:
        self.inside_s = 0.0
        for owner, name in [
            (_native.Program, "run"),
            *((_native.Machine, name) for name in ("draw", "copy_slots", "fold", "penalize")),
        ]:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.inside_s += time.perf_counter() - start
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", nargs="+", default=["none", "int8", "int4"])
    options = parser.parse_args()
    watch, question = Stopwatch(), [{"role": "user", "content": "Explain how a cactus survives in the desert."}]
    for quantization in options.quantization:
        with LLM(options.model, options.draft, quantization=quantization) as llm:
            stream = llm.stream(question, SamplingParams(temperature=0, max_tokens=192, ignore_eos=True))
            next(stream)
            watch.inside_s, start = 0.0, time.perf_counter()
            "".join(stream)
            total_s, rounds = time.perf_counter() - start, stream.result.stats.rounds
        outside_s = total_s - watch.inside_s
        print(
            f"{quantization}: {1000 * outside_s / rounds:.2f} ms a round outside the kernels, {outside_s / total_s:.1%}"
        )


if __name__ == "__main__":
    main()
