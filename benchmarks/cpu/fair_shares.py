"""A short request that comes during a long prefill: its time to the first token, and what it costs the long one.

The engine is stepped as the server steps it. The short request arrives at the worst moment, just after a pass
has begun, and each repeat sends it at another point of the long prompt.
"""

import argparse
import random
import time
from statistics import median

from saguaro import SamplingParams
from saguaro.config import Settings
from saguaro.engine.input_processor import Prompt
from saguaro.engine.sequence import Sequence
from saguaro.launch.assembly import Assembly, assemble

MAX_FIRST_TOKEN_S, MAX_RATIO = 2.0, 1.1
QUESTION = "Explain how a cactus survives in the desert."


def submit(parts: Assembly, prompt: Prompt, tokens: int) -> Sequence:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    [sequence] = parts.input_processor.request(prompt, params).sequences
    parts.engine.add(sequence)
    return sequence


def run(parts: Assembly, prompt: list[int], answer_tokens: int, send_at: int | None) -> tuple[float, float]:
    """The times to the long prompt's first token and to the short one's, which is sent once `send_at` are read."""
    long = submit(parts, prompt, 1)
    first_token_s = 0.0
    if send_at is not None:
        while long.table.length < send_at and not long.finish_reason:
            parts.engine.step()
        sent_s = time.perf_counter()
        parts.engine.step()
        short = submit(parts, parts.input_processor.as_user_turn(QUESTION), answer_tokens)
        while not short.output:
            parts.engine.step()
        first_token_s = time.perf_counter() - sent_s
    while parts.engine.is_busy:
        parts.engine.step()
    return long.stats.ttft_s, first_token_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--answer-tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = Settings(options.model, mode="ar", quantization=options.quantization, enable_prefix_caching=False)
    alone, shared, first_tokens = [], [], []
    with assemble(settings) as parts:
        prompt = random.Random(0).choices(range(parts.input_processor.vocab), k=options.prompt_tokens)
        run(parts, prompt[:64], 1, None)
        for repeat in range(options.repeats):
            send_at = int(len(prompt) * (repeat + 0.5) / options.repeats)
            alone.append(run(parts, prompt, options.answer_tokens, None)[0])
            prefill_s, first_token_s = run(parts, prompt, options.answer_tokens, send_at)
            shared.append(prefill_s)
            first_tokens.append(first_token_s)
            print(
                f"sent at token {send_at}: first token after {first_token_s:.2f} s; "
                f"prefill {prefill_s:.1f} s, and {alone[-1]:.1f} s alone",
                flush=True,
            )
    ratio = median(shared) / median(alone)
    print(f"slowest first token: {max(first_tokens):.2f} s (goal: at most {MAX_FIRST_TOKEN_S})")
    print(f"prefill against alone, by medians: {ratio:.3f} (goal: at most {MAX_RATIO})")


if __name__ == "__main__":
    main()
