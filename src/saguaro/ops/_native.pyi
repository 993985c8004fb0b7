"""The types of csrc/module.cpp."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from saguaro.ops.rules import Attending, DeltaRule, Routing

_Floats = NDArray[np.float32]
_Doubles = NDArray[np.float64]
_Indices = NDArray[np.int32]
_Ints = NDArray[np.int64]
_Tables = tuple[_Indices, _Indices, _Indices, int]

LANES: int
STRIP_PANELS: int

def rest() -> None: ...
def instruction_sets() -> list[str]: ...
def choose(scores: _Doubles, groups: _Ints, quotas: _Ints, chosen: NDArray[np.bool_], /) -> None: ...

class Number(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    power_of_two = 3
    int8 = 4
    float8 = 5

class Grouping(enum.Enum):
    none = 0
    integers = 1
    floats = 2

class TextIndex:
    LONGEST: int
    def __len__(self) -> int: ...
    def extend(self, tokens: Sequence[int], /) -> None: ...
    def continuations(self, context: Sequence[int], /) -> list[tuple[int, int]]: ...

class Matrix:
    outputs: int
    inputs: int
    def __init__(
        self,
        panels: NDArray[np.uint8],
        bias: _Floats | None,
        encoding: tuple[Number, int, int, bool, int, int, Grouping],
        outputs: int,
        inputs: int,
        levels: Sequence[int],
        factor_step: float,
        factor_first: float,
        channel_scales: _Floats | None,
        order: _Indices | None,
        group: tuple[int, Number],
    ) -> None: ...

class Cache:
    bytes: int
    kv_heads: int
    head_dim: int
    def __init__(self, number: Number, slots: int, kv_heads: int, head_dim: int, /) -> None: ...
    def place(self, data: NDArray[np.uint8], /) -> None: ...

class Memory:
    floats: int
    channels: int
    heads: int
    value_dim: int
    def __init__(
        self, states: int, slots: int, channels: int, taps: int, heads: int, key_dim: int, value_dim: int, /
    ) -> None: ...
    def place(self, data: _Floats, /) -> None: ...

class Curve(enum.Enum):
    silu = 0
    gelu = 1
    sigmoid = 2
    tanh = 3

class Activation:
    def __init__(self, curve: Curve, slope: float, limit: float, shift: float, /) -> None: ...

class Value:
    width: int
    outputs_only: bool
    def __init__(self, buffer: int, width: int, outputs_only: bool, /) -> None: ...

class Machine:
    def __init__(self, isa: str, threads: int, cores: list[int], /) -> None: ...
    def copy_slots(self, layers: Sequence[Cache], sources: Sequence[int], destinations: Sequence[int], /) -> None: ...
    def copy_states(self, layers: Sequence[Memory], sources: Sequence[int], destinations: Sequence[int], /) -> None: ...
    def fold(self, layers: Sequence[Memory], state: int, position: int, slots: Sequence[int], /) -> None: ...
    def penalize(
        self, logits: _Floats, owners: _Ints, paths: _Ints, tokens: _Indices, counts: _Floats, amounts: _Floats, /
    ) -> None: ...
    def spread(self, logits: _Floats, tokens: _Ints, out: _Floats, /) -> None: ...
    def cutoffs(self, logits: _Floats, filters: Sequence[tuple[float, int, float, float]], /) -> list[float]: ...
    def normalizers(self, logits: _Floats, rules: Sequence[tuple[float, float]], /) -> list[float]: ...
    def draw(
        self,
        logits: _Floats,
        temperatures: _Doubles,
        floors: _Doubles,
        keys: NDArray[np.uint64],
        tokens: NDArray[np.int64],
        scores: _Floats,
        /,
    ) -> None: ...

class Program:
    def __init__(self, machine: Machine, /) -> None: ...
    def embed(self, table: Matrix, first: int, out: Value, /) -> None: ...
    def rotary(self, frequencies: _Floats, scale: float, out: Value, /) -> None: ...
    def add(self, a: Value, b: Value, out: Value, /) -> None: ...
    def join(self, a: Value, b: Value, out: Value, /) -> None: ...
    def norm(self, x: Value, weight: _Floats, eps: float, out: Value, /) -> None: ...
    def linear(self, x: Value, matrix: Matrix, out: Value, /) -> None: ...
    def multiply(self, a: Value, b: Value, out: Value, /) -> None: ...
    def scale(self, x: Value, factor: float, out: Value, /) -> None: ...
    def columns(self, x: Value, first: int, out: Value, /) -> None: ...
    def activate(self, x: Value, rule: Activation, out: Value, /) -> None: ...
    def gate(self, gate_up: Value, rule: Activation, out: Value, /) -> None: ...
    def experts(
        self,
        x: Value,
        logits: Value,
        gate_up: Sequence[Sequence[Matrix]],
        down: Sequence[Matrix],
        routing: Routing,
        activation: Activation,
        out: Value,
        /,
    ) -> None: ...
    def attention(self, qkv: Value, cos_sin: Value, cache: Cache, rule: Attending, out: Value, /) -> None: ...
    def convolve(self, x: Value, memory: Memory, taps: _Floats, bias: _Floats | None, out: Value) -> None: ...
    def delta_net(self, x: Value, memory: Memory, rule: DeltaRule, out: Value, /) -> None: ...
    def store(self, qkv: Value, cos_sin: Value, cache: Cache, rule: Attending, /) -> None: ...
    def convolve_block(self, x: Value, changes: Value, taps: _Floats, out: Value, /) -> None: ...
    def outputs(self, x: Value, out: Value, /) -> None: ...
    def visit(self, x: Value, visitor: Callable[[_Floats], None], /) -> None: ...
    def run(
        self,
        machine: Machine,
        whole: _Tables,
        recent: _Tables,
        outputs: _Indices,
        result: Value,
        destination: _Floats,
        shortlist: NDArray[np.bool_] | None = None,
    ) -> None: ...
