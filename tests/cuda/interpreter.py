"""Makes Triton's interpreter a fair stand-in for a card's order of summing, and a quicker one."""

import dataclasses

import numpy as np
from triton.runtime import interpreter

# The inputs that a tensor core takes in one step.
STEP = 16


def dot_in_steps(builder, a, b, start, *_):
    """numpy's order of summing follows the shapes. This checks the kernels' own order, not a compiler's or a card's."""
    sums = start.data
    left, right = a.data.astype(np.float64), b.data.astype(np.float64)
    for first in range(0, left.shape[1], STEP):
        products = left[:, first : first + STEP, None] * right[None, first : first + STEP]
        sums = (sums + products.cumsum(1)[:, -1]).astype(np.float32)
    return interpreter.TensorHandle(sums, start.dtype.scalar)


def install():
    interpreter.InterpreterBuilder.create_dot = dot_in_steps

    # Checking each sum of integers for overflow, and looking up types, take about half of the time.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_type, known = interpreter._get_np_dtype, {}

    def remembered_numpy_type(dtype):
        scalar = dtype.scalar
        name = "pointer" if scalar.is_ptr() else scalar.name
        return known[name] if name in known else known.setdefault(name, numpy_type(dtype))

    interpreter._get_np_dtype = remembered_numpy_type

    # Each call of a device function patches the whole language again.
    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        is_library = function.__module__.startswith("triton.")
        if is_library not in patched:
            patched.add(is_library)
            return patch(function)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
