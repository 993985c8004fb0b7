import os

import pytest


def slow_if_interpreted(case, *marks):
    """A case that takes long under Triton's interpreter only, so that the checks on a real GPU keep it."""
    is_interpreted = os.environ["SAGUARO_TEST_DEVICE"] == "cpu"
    return pytest.param(case, marks=[pytest.mark.slow, *marks] if is_interpreted else marks)
