"""Lets the tests run on another build of the kernels. It acts before tests/conftest.py imports them."""

import importlib.util
import os
import sys

if path := os.environ.get("SAGUARO_TEST_NATIVE"):
    spec = importlib.util.spec_from_file_location("saguaro.ops._native", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
