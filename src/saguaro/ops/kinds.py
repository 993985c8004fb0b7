"""What each back end can do. Planning reads this before any of them is imported."""

from typing import NamedTuple


class BackendKind(NamedTuple):
    name: str
    maps_weights: bool = False  # it runs from a file of the weight cache, which is in the layout of its kernels
    states_on_device: bool = False  # the hidden states that are kept for a head lie there, and not on the host
    rolls_out: bool = False  # a draft runs all of a round's steps on the device, without waiting for the host
    compiles_slowly: bool = False  # each form of a pass takes seconds, and memory of its own


NATIVE = BackendKind("native", maps_weights=True)  # ops/cpu.py
TRITON = BackendKind("triton", states_on_device=True, rolls_out=True, compiles_slowly=True)  # ops/cuda
TORCH = BackendKind("torch")  # ops/reference.py
