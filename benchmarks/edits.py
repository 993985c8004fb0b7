"""Requests like an agent's: a small change to some code, which the reply copies whole. The code is Python's own."""

import colorsys
import fnmatch
import heapq
import inspect
import shlex
import textwrap
from collections.abc import Callable

_CHANGES: list[tuple[Callable[..., object], str]] = [
    (colorsys.rgb_to_hls, "Rename the variable maxc to largest."),
    (textwrap.indent, "Rename the parameter prefix to margin."),
    (fnmatch.filter, "Rename the variable result to matches."),
    (colorsys.hsv_to_rgb, "Add type annotations to the signature."),
    (shlex.quote, "Rename the parameter s to text."),
    (heapq.nsmallest, "Rename the variable top to bound."),
]


def edit_requests() -> list[str]:
    return [
        f"```python\n{inspect.getsource(function)}```\n{change} Reply with the whole function, and nothing else."
        for function, change in _CHANGES
    ]
