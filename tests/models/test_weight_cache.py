import os

import pytest
import torch

from saguaro.models import loader, weight_cache
from saguaro.ops.quantize import quantize
from saguaro.ops.reference import TorchBackend
from saguaro.storage import write_atomically
from tests import tiny


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a model at int4, and gives its logits and the number of matrices that had to be quantised."""
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "cache"))
    folder = tiny.save(tiny.random_model(), tmp_path / "model")

    def run():
        calls = []
        monkeypatch.setattr(loader, "quantize", lambda *args: calls.append(1) or quantize(*args))
        return tiny.all_logits(tiny.runner_for(folder, quantization="int4"), range(20)).tolist(), len(calls)

    return run


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: b"\xff" * len(data),
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b",32,false,", b",16,false,", 1),
    ],
)
def test_a_second_start_reads_the_cache_and_rebuilds_only_what_is_damaged(load, tmp_path, damage):
    logits, quantized = load()
    entries = sorted(tmp_path.glob("cache/weights/*/*"))
    assert quantized == len(entries) == 10
    assert load() == (logits, 0)
    entries[3].write_bytes(damage(entries[3].read_bytes()))
    assert (load(), load()) == ((logits, 1), (logits, 0))


def test_changed_weights_and_another_version_replace_their_entries(load, tmp_path, monkeypatch):
    old, _ = load()
    tiny.save(tiny.random_model(seed=1), tmp_path / "model")
    new, quantized = load()
    assert (new != old, quantized) == (True, 10)
    monkeypatch.setattr(weight_cache, "VERSION", 2)
    assert load() == (new, 10)
    assert len(list(tmp_path.glob("cache/weights/*/*"))) == 10


def test_a_cache_that_cannot_be_written_costs_one_warning(load, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert load()[1] == 10
    assert caplog.text.count("cannot be kept") == 1


@pytest.mark.parametrize("linux", [True, False])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, linux):
    def interrupted():
        yield b"half"
        raise KeyboardInterrupt

    if not linux:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for content in (b"first", b"old"):
        write_atomically(tmp_path / "entry", [content])
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "entry", interrupted())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"entry": b"old"}


@pytest.mark.parametrize(("bits", "largest"), [(4, -8), (8, 127)])
def test_rounding_is_no_worse_than_the_rule_of_q4_0_and_q8_0(bits, largest):
    weight = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    scales = (weight.gather(1, weight.abs().argmax(1, keepdim=True)) / largest).half()
    theirs = (weight / scales).round().clamp(max=2 ** (bits - 1) - 1) * scales
    assert (quantize(weight, bits).dequantize() - weight).norm() <= 1.02 * (theirs - weight).norm()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_model_matches_its_definition(target, quantization):
    native, plain = (tiny.runner_for(target, backend, quantization=quantization) for backend in (None, TorchBackend()))
    expected = tiny.all_logits(plain, range(40))
    # The kernels also round the activations to int8.
    assert (tiny.all_logits(native, range(40)) - expected).norm() < 0.04 * expected.norm()
