import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from typer.testing import CliRunner

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints import conversion, weight_cache, weight_file
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.cli.main import app
from saguaro.ops.quantize import quantize
from saguaro.ops.reference import TorchBackend
from saguaro.storage import written_atomically
from tests import tiny
from tests.families.cases import model_of
from tests.gguf_writer import write

MATRICES = 10


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/weights/*"))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a model, and gives its logits and the number of matrices that had to be quantised."""
    folder = tiny.save(tiny.random_model(), tmp_path / "model")

    def run(quantization="int4"):
        calls = []
        monkeypatch.setattr(conversion, "quantize", lambda *args: calls.append(1) or quantize(*args))
        return logits_of(tiny.runner_for(folder, quantization=quantization)), len(calls)

    return run


def logits_of(runner):
    return tiny.all_logits(runner, range(20)).tolist()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[1000:],
        lambda data: b"\xff" * len(data),
        lambda data: flipped(data, 5000),
        lambda data: flipped(data, -24),
        lambda data: data.replace(b",32,false,", b",16,false,", 1),
    ],
)
def test_a_second_start_converts_nothing_unless_the_file_is_damaged(load, entries, damage):
    logits, quantized = load()
    assert (quantized, load()) == (MATRICES, (logits, 0))
    [entry] = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (load(), load()) == ((logits, MATRICES), (logits, 0))


def test_changed_weights_and_another_version_replace_their_entry(load, entries, tmp_path, monkeypatch):
    old, _ = load()
    tiny.save(tiny.random_model(seed=1), tmp_path / "model")
    new, quantized = load()
    assert (new != old, quantized) == (True, MATRICES)
    monkeypatch.setattr(weight_file, "VERSION", 99)
    assert load() == (new, MATRICES)
    assert len(entries()) == 1


def test_a_mapped_file_may_be_deleted_or_replaced(target, entries, tmp_path):
    expected = logits_of(tiny.runner_for(target))
    first, second = tiny.runner_for(target), tiny.runner_for(target)
    [entry] = entries()
    with open("/proc/self/maps") as maps:
        assert any(str(entry) in line and " r--s " in line for line in maps)
    (tmp_path / "zeros").write_bytes(bytes(entry.stat().st_size))
    (tmp_path / "zeros").replace(entry)
    assert logits_of(first) == expected
    shutil.rmtree(tmp_path / "cache")
    assert logits_of(second) == expected


@pytest.mark.parametrize("obstacle", ["a file", "the limit", "the disk"])
def test_a_cache_that_cannot_be_written_costs_one_warning(load, entries, tmp_path, monkeypatch, caplog, obstacle):
    expected = load()
    shutil.rmtree(tmp_path / "cache")
    if obstacle == "a file":
        (tmp_path / "cache").write_text("not a folder")
    elif obstacle == "the limit":
        monkeypatch.setenv("SAGUARO_CACHE_LIMIT_GB", "1e-6")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert (load(), entries()) == (expected, [])
    assert caplog.text.count("cannot be kept") == 1


def test_the_least_recently_used_goes_first(load, monkeypatch):
    for quantization in ("int4", "int8", "int4"):
        load(quantization)
    older, newer = weight_cache.contents()
    assert (older.precision, newer.precision) == ("int8", "int4")
    dense_bytes = Precision().weight_bytes(open_model(older.model))
    monkeypatch.setenv("SAGUARO_CACHE_LIMIT_GB", str((dense_bytes + newer.size_bytes + 1) / 1e9))
    load("none")
    assert [entry.precision for entry in weight_cache.contents()] == ["int4", "as stored"]


@pytest.mark.parametrize("limit", ["ten", "-1", "nan"])
def test_a_bad_limit_is_named(load, monkeypatch, limit):
    monkeypatch.setenv("SAGUARO_CACHE_LIMIT_GB", limit)
    with pytest.raises(SaguaroError, match="SAGUARO_CACHE_LIMIT_GB must be a number"):
        load()


def test_listing_and_clearing(load, entries, target, tmp_path):
    def cache(*arguments):
        return CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False).output

    load()
    tiny.runner_for(target)
    current = entries()[0]
    current.with_name("0" * 24).write_bytes(current.read_bytes()[:-8] + (99).to_bytes(8, "little"))
    assert cache() == cache("list")
    assert all(text in cache() for text in (f"{tmp_path / 'model'}  int4", f"{target}  as stored", "another release"))
    with pytest.raises(SaguaroError, match="'typo' is not in the cache"):
        cache("clear", "typo")
    cache("clear", str(target))
    assert str(target) not in cache() and len(entries()) == 2
    cache("clear")
    assert entries() == []


WARM_START = """
import sys
from saguaro import LLM, SamplingParams

with LLM(sys.argv[1], sys.argv[2], mode="sd") as llm:
    [result] = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(seed=0, max_tokens=8))
heavy = [name for name in sys.modules if name == "torch" or ".modeling_" in name and name.startswith("transformers.m")]
print(result.outputs[0].token_ids, heavy)
"""


def test_a_warm_start_imports_neither_torch_nor_a_model_of_transformers(target, tmp_path):
    model = tiny.random_model(hidden_size=64, intermediate_size=128, head_dim=16)
    path = write(model, tmp_path / "model.gguf", lambda name: Kind.Q8_0)
    with LLM(path, target, mode="sd") as llm:
        [cold] = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(seed=0, max_tokens=8))
    warm = subprocess.check_output([sys.executable, "-c", WARM_START, path, target], text=True)
    assert warm.strip() == f"{cold.outputs[0].token_ids} []"


def test_experts_may_exceed_the_memory_if_they_are_mapped(tmp_path, monkeypatch, caplog):
    folder = tiny.save(model_of("qwen3 moe"), tmp_path / "experts")
    size_bytes = Precision().weight_bytes(open_model(str(folder)))
    monkeypatch.setattr("saguaro.machine.device.available_memory_bytes", lambda: int(0.9 * size_bytes))
    with LLM(folder) as llm:
        assert len(llm.generate("a", SamplingParams(max_tokens=5, ignore_eos=True))[0].outputs[0].token_ids) == 5
    assert caplog.text.count("experts are read from disk") == 1
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "another"))
    monkeypatch.setenv("SAGUARO_CACHE_LIMIT_GB", "0")
    with pytest.raises(SaguaroError, match="too large for the memory"):
        LLM(folder)


@pytest.mark.parametrize("linux", [True, False])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, linux):
    if not linux:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for content in (b"first", b"old"):
        with written_atomically(tmp_path / "entry") as file:
            file.write(content)
    with pytest.raises(KeyboardInterrupt), written_atomically(tmp_path / "entry") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"entry": b"old"}


@pytest.mark.parametrize(("bits", "largest"), [(4, -8), (8, 127)])
def test_rounding_is_no_worse_than_the_rule_of_q4_0_and_q8_0(bits, largest):
    weight = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    scales = (weight.gather(1, weight.abs().argmax(1, keepdim=True)) / largest).half()
    theirs = (weight / scales).round().clamp(max=2 ** (bits - 1) - 1) * scales
    assert (torch.from_numpy(quantize(weight, bits).dequantize()) - weight).norm() <= 1.02 * (theirs - weight).norm()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_model_matches_its_definition(target, quantization):
    native, plain = (tiny.runner_for(target, backend, quantization=quantization) for backend in (None, TorchBackend()))
    expected = tiny.all_logits(plain, range(40))
    # The kernels also round the activations to int8.
    assert (tiny.all_logits(native, range(40)) - expected).norm() < 0.04 * expected.norm()
