"""Times vLLM, in a process that imports nothing of this project. baselines.py starts it."""

import json
import sys
import time
from pathlib import Path


def main() -> None:
    import vllm

    folder, result = sys.argv[1], Path(sys.argv[4])
    context, tokens = int(sys.argv[2]), int(sys.argv[3])
    llm = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=context + tokens + 1,
        max_num_seqs=1,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.8,
    )

    def seconds(count: int) -> float:
        params = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        start_s = time.perf_counter()
        llm.generate({"prompt_token_ids": [1] * context}, params, use_tqdm=False)
        return time.perf_counter() - start_s

    seconds(tokens)
    # The difference leaves the prompt out.
    decoding_s = seconds(1 + tokens) - seconds(1)
    result.write_text(json.dumps({"release": vllm.__version__, "tokens_per_second": tokens / decoding_s}))


if __name__ == "__main__":
    main()
