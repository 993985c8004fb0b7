"""How every kernel is launched, and the features that make a pass faster without changing a bit of it."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_HOPPER = (9, 0)
_REGISTERS = 1 << 16  # of a multiprocessor
_MAX_THREAD_REGISTERS = 255


@dataclass(frozen=True)
class Features:
    """check/verdict.py turns off any that gives other bits on this card."""

    fused_kernels: bool = False  # a product applies its gate, and a norm the sum before it
    wide_tiles: bool = False  # attention and experts take 64 rows at once where there are many, instead of 16
    tuned_tiles: bool = False  # products use the tiles that tuner.py has chosen
    paired_unpacking: bool = False  # 4-bit weights become bfloat16 two at a time
    chained_launch: bool = False  # a kernel starts while the last one ends: programmatic dependent launch

    @staticmethod
    def of(device: torch.device) -> "Features":
        """All that the device has. Triton's interpreter runs no assembly."""
        is_gpu = device.type == "cuda"
        return Features(
            fused_kernels=True,
            wide_tiles=True,
            tuned_tiles=True,
            paired_unpacking=is_gpu,
            chained_launch=is_gpu and torch.cuda.get_device_capability(device) >= _HOPPER,
        )

    @property
    def names(self) -> list[str]:
        """Of those that are on."""
        return [field.name for field in fields(self) if getattr(self, field.name)]


@dataclass(frozen=True)
class Launcher:
    features: Features

    def run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
        """A kernel's last parameter is CHAINED, which it hands to `follow`."""
        if math.prod(grid) == 0:
            return
        is_chained = self.features.chained_launch
        kernel[grid](
            *arguments,
            is_chained,
            num_warps=warps,
            num_stages=stages,
            launch_pdl=is_chained,
            # Left to itself, the assembler may spill a few registers to fit one more program on a multiprocessor.
            maxnreg=min(_MAX_THREAD_REGISTERS, _REGISTERS // (32 * warps)),
            # Whether the compiler fuses a product with a sum depends on the code around them, and changes the bits.
            enable_fp_fusion=False,
        )


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Waits for the kernel before this one, and then lets the next start. So at most two are under way.

    Every program calls it first. Before it, only weights may be touched.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
