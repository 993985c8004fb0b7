"""The tuner and the self-check, with faults planted in the kernels."""

import logging
import math
import re

import pytest
import torch
from typer.testing import CliRunner

from saguaro import storage
from saguaro.errors import DeviceError
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.families.cases import model_of
from tests.heads.oracles import HEADS


@pytest.fixture
def start(backend, chunk, device, small, monkeypatch, tmp_path):
    """Starts a model on a back end that checks itself. Returns the runner and the report."""
    from saguaro.ops.cuda import tuner
    from saguaro.ops.cuda.backend import CudaBackend

    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "cache"))
    if device == "cpu":  # the interpreter has no timer, and takes long over many rows
        monkeypatch.setattr(tuner, "seconds", lambda work: 1 / work.args[-1].inputs)
        monkeypatch.setattr(tuner, "ROW_CLASSES", tuner.ROW_CLASSES[:1])

    def started(folder=small, **precision):
        checking, lines = CudaBackend(device, checks=True), []
        checking.report = lines.append
        return tiny.runner_for(folder, checking, **precision or {"dtype": "float16"}), lines

    return started


def plant(monkeypatch, module, name, spoil):
    """`spoil` gets the function's result and its arguments, and returns another result."""
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: spoil(right(*arguments), *arguments))


def next_number(x):
    return torch.nextafter(x, torch.full_like(x, math.inf))


def test_a_sound_device_keeps_every_feature_and_its_tiles_for_the_next_start(start, monkeypatch, caplog):
    from saguaro.ops.cuda import tuner

    with caplog.at_level(logging.WARNING, "saguaro"):
        _, lines = start()
    assert not caplog.records
    assert "equal bits: in a prompt, in a tree, alone" in lines
    assert any(line.startswith("features in use: fused kernels, wide tiles, tuned tiles") for line in lines)
    assert len(storage.entries("tiles")) == sum(line.startswith("tile for") for line in lines) >= 4

    monkeypatch.delattr(tuner, "seconds")
    monkeypatch.setattr(tuner, "BUDGET_S", 0)
    assert start()[1] == lines


def test_a_wrong_kernel_is_named_and_never_serves(start, monkeypatch):
    from saguaro.ops.cuda import attention

    def lose_one_number(mixed, *_):
        mixed[:, 3] = 0
        return mixed

    plant(monkeypatch, attention, "attend", lose_one_number)
    with pytest.raises(DeviceError, match=r"the kernels of `attention` differ from the reference by \d+%"):
        start()


def test_an_order_that_follows_the_batch_is_refused(start, monkeypatch):
    from saguaro.ops.cuda import product

    def add_in_two_halves_for_few_rows(result, launcher, x, matrix, curve, tile):
        if len(x) > 1:
            return result
        weights, half = matrix.channels(torch.arange(matrix.outputs, device=x.device)), x.shape[1] // 2
        return x[:, :half].float() @ weights[:, :half].T + x[:, half:].float() @ weights[:, half:].T

    plant(monkeypatch, product, "multiply", add_in_two_halves_for_few_rows)
    with pytest.raises(DeviceError, match="a row has other bits alone than in a prompt"):
        start()


@pytest.mark.parametrize("fault", ["other bits", slow_if_interpreted("an error")])
def test_a_feature_that_fails_is_turned_off_with_one_line(start, backend, small, monkeypatch, caplog, fault):
    from saguaro.ops.cuda import attention

    def spoil_wide_tiles(mixed, launcher, *_):
        if launcher.features.wide_tiles and fault == "an error":
            raise RuntimeError("cannot compile /home/someone/attention.py")
        return next_number(mixed) if launcher.features.wide_tiles else mixed

    expected = tiny.all_logits(tiny.runner_for(small, backend, dtype="float16"), [5, 6, 7])
    plant(monkeypatch, attention, "attend", spoil_wide_tiles)
    with caplog.at_level(logging.WARNING, "saguaro"):
        runner, lines = start()
    [warning] = caplog.messages
    assert re.search(
        "turned off wide tiles, with which a pass (has other bits in a prompt|raised RuntimeError)", warning
    )
    assert any(line.startswith("features in use: fused kernels, tuned tiles") for line in lines)
    assert "/" not in "".join(lines)
    assert torch.equal(tiny.all_logits(runner, [5, 6, 7]), expected)


def test_a_wrong_draw_is_refused(start, monkeypatch):
    from saguaro.ops.cuda.sampling import Sampling

    plant(monkeypatch, Sampling, "floors", lambda floors, *_: floors + 0.25)
    with pytest.raises(DeviceError, match="the filters or the draw differ"):
        start()


@pytest.fixture
def tuned(start, backend):
    """Tunes one product, and returns its tile for few rows."""
    from saguaro.ops.cuda import tuner
    from saguaro.ops.cuda.card import Card
    from saguaro.ops.cuda.launcher import Features, Launcher
    from saguaro.ops.cuda.tiles import Shape, Tiling

    matrix = backend.matrix(torch.randn(80, 300, dtype=torch.float16))
    shape = Shape.of(matrix, torch.float16, None)

    def tile(**card):
        tiling = Tiling({shape: matrix})
        tuner.tune(Launcher(Features()), tiling, Card.of(backend.device)._replace(**card))
        return tiling.tile(shape, 3)

    return tile


def test_the_fastest_tile_loses_if_its_bits_differ(tuned, monkeypatch):
    from saguaro.ops.cuda import product, tuner

    monkeypatch.setattr(tuner, "seconds", lambda work: work.args[-1].channels)
    assert tuned().channels == 16
    plant(monkeypatch, product, "multiply", lambda out, *given: next_number(out) if given[-1].channels == 16 else out)
    assert tuned().channels == 16  # from the cache
    assert tuned(name="another card").channels == tuned(triton_version="99").channels == 32


def test_a_damaged_choice_is_made_again_and_a_spent_budget_keeps_the_reference(tuned, monkeypatch):
    from saguaro.ops.cuda import tuner

    monkeypatch.setattr(tuner, "seconds", lambda work: work.args[-1].channels)
    chosen = tuned()
    for damage in (b"", b'{"version":1,"tile":{"rows":3,"channels":5,"inputs":7,"warps":1,"stages":1}}'):
        for path in storage.cache_folder("tiles").iterdir():
            path.write_bytes(damage)
        assert tuned() == chosen
    monkeypatch.setattr(tuner, "BUDGET_S", 0)
    assert tuned(name="another card").channels == 64


@pytest.mark.parametrize("case", [*map(slow_if_interpreted, ["gpt-oss", "qwen3.5 moe", "gemma4 small", "lfm2"])])
def test_the_other_ops_pass_too(start, case, tmp_path):
    _, lines = start(tiny.save(model_of(case), tmp_path), quantization="int4")
    assert not [line for line in lines if line.startswith("turned off")]


@pytest.fixture
def always_checking(start, monkeypatch):
    from saguaro.ops.cuda.backend import CudaBackend

    monkeypatch.setattr(CudaBackend.__init__, "__defaults__", (True,))


@pytest.mark.parametrize("kind", [*map(slow_if_interpreted, ["mtp", "assistant", "eagle3", "dflash 2"])])
def test_heads_pass_too(always_checking, device, kind, tmp_path, caplog):
    from saguaro import LLM

    make, options = HEADS[kind]
    oracle = make(tmp_path, **options)
    placed = {"backend": "triton", "device": device, "draft_device": device, "kv_cache_tokens": 256}
    with caplog.at_level(logging.DEBUG, "saguaro"):
        LLM(oracle.model, oracle.draft, mode="sd", lookahead=2, **placed).close()
    assert sum(message.startswith("features in use: fused kernels") for message in caplog.messages) >= 2
    assert "turned off" not in caplog.text


def test_the_report_has_no_paths(always_checking, small, device, monkeypatch):
    from saguaro.cli.main import app
    from saguaro.ops.cuda import elementwise

    command = ["bench", small, "--check", "--backend", "triton", "--device", device, "--dtype", "float16"]
    passed = CliRunner().invoke(app, command)
    assert passed.exit_code == 0, passed.output
    assert re.search(r"Triton \d.*attention: within .*tile for 16 rows.*\nPassed.\n", passed.stdout, re.DOTALL)

    plant(monkeypatch, elementwise, "rotary", lambda angles, *_: -angles)
    failed = CliRunner().invoke(app, command)
    assert failed.exit_code == 1
    assert "FAILED: the kernels of `rotary` differ" in failed.stdout
    assert "/" not in passed.stdout + failed.stdout and "small" not in passed.stdout
