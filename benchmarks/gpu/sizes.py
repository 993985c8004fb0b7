"""How large each measurement is: on a GPU, and in the tiny run that checks the benchmark itself on a CPU."""

from dataclasses import dataclass

# The names in shapes.py of a target and its draft.
Pair = tuple[str, str]


@dataclass(frozen=True)
class Size:
    device: str
    dtype: str
    pairs: tuple[Pair, ...]  # the first is also quantised, served, and compared with other engines
    largest_pair: Pair  # for five GPUs or more
    cpu_pair: Pair
    split_pairs: tuple[Pair, ...]  # larger than a small card
    context: int  # tokens in a prompt
    long_context: int  # for the attention kernel alone
    tokens: int  # in an output
    cpu_tokens: int
    lookahead: int
    budget: int
    repeats: int
    concurrencies: tuple[int, ...]
    streamed_bytes: int  # that a kernel reads in one timing, which must be far more than the device's cache holds
    max_checked_rows: int  # the graphs for larger passes are not checked

    @property
    def is_tiny(self) -> bool:
        return self.device == "cpu"


FULL = Size(
    device="cuda:0",
    dtype="bfloat16",
    pairs=(("Llama-3.1-8B", "Llama-3.2-1B"), ("Qwen3-32B", "Qwen3-0.6B")),
    largest_pair=("Llama-3.1-70B", "Llama-3.2-1B"),
    cpu_pair=("SmolLM2-1.7B", "SmolLM2-135M"),
    split_pairs=(("Qwen3-32B", "Qwen3-0.6B"), ("Qwen3.5-35B-A3B", "Qwen3.5-0.8B")),
    context=128,
    long_context=4096,
    tokens=192,
    cpu_tokens=24,
    lookahead=5,
    budget=18,
    repeats=20,
    concurrencies=(1, 4, 16, 64),
    streamed_bytes=4 << 30,
    max_checked_rows=512,
)

# Triton's interpreter has no bfloat16 product, so this takes float16.
TINY = Size(
    device="cpu",
    dtype="float16",
    pairs=(("tiny", "tiny"),),
    largest_pair=("tiny", "tiny"),
    cpu_pair=("tiny", "tiny"),
    split_pairs=(("tiny", "tiny"),),
    context=2,
    long_context=16,
    tokens=8,
    cpu_tokens=24,
    lookahead=2,
    budget=2,
    repeats=1,
    concurrencies=(2,),
    streamed_bytes=1,
    max_checked_rows=16,
)
