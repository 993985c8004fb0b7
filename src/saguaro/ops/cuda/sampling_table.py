"""What the sampling kernels are told about each row. It is all data, so that one graph serves for any logits."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

# The tokens that one program looks at.
CHUNK = 1024

# A padding row is all zeros, and so has no tokens.
ROW = np.dtype(
    [
        ("address", np.int64),  # of its float32 logits
        ("vocab", np.int64),
        ("temperature", np.float64),
        ("key", np.uint64),  # of its noise
        ("floor", np.float64),
        ("count", np.int64),  # how many tokens to rank
        ("top_k", np.int64),  # 0 keeps all
        ("top_p", np.float64),
        ("min_p_gap", np.float64),  # the floor that min-p sets, relative to the highest logit
    ]
)
FIELDS = tl.constexpr(len(ROW.names or ()))
ADDRESS, VOCAB, TEMPERATURE, KEY, FLOOR, COUNT, TOP_K, TOP_P, MIN_P_GAP = map(tl.constexpr, range(FIELDS.value))


def table_for(logits: Tensor, rows: int) -> NDArray[np.void]:
    """With padding up to that many rows."""
    count, vocab = logits.shape
    table = np.zeros(rows, ROW)
    table["address"][:count] = logits.data_ptr() + np.arange(count) * logits.stride(0) * logits.itemsize
    table["vocab"][:count] = vocab
    return table


@triton.jit
def real(field: tl.tensor) -> tl.tensor:
    """The kernels take the table as integers."""
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def logits_at(row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A token that the row lacks, or whose logit is NaN, gets minus infinity."""
    address = tl.load(row + ADDRESS).to(tl.pointer_type(tl.float32))
    logits = tl.load(address + tokens, tokens < tl.load(row + VOCAB), float("-inf"))
    return tl.where(logits == logits, logits, float("-inf"))
