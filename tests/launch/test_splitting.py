"""Where a model that is larger than the card goes, on described machines. The models are configs without weights."""

import json

import pytest

from benchmarks.gpu.shapes import describe
from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.config import Settings
from saguaro.launch.fitting import Machine, needs_of
from saguaro.launch.plan import make_plan
from saguaro.launch.resolve import resolve
from saguaro.launch.splitting import remember
from saguaro.machine.device import Cuda
from saguaro.machine.hardware import Core, Hardware
from saguaro.machine.placement import devices
from saguaro.models.split import Split
from tests import tiny
from tests.launch.test_plan import same_times

GB = 2**30


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return {
        name: describe(name, root, "bfloat16", max_positions=32768)
        for name in ("Qwen3-32B", "Qwen3.5-35B-A3B", "Llama-3.1-8B", "Qwen3-0.6B")
    }


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "cache"))


def started(settings, card_gb, host_gb=128, keeps=False):
    """The plan, and the bytes that it puts on the card."""
    free = Cuda.usable_bytes(card_gb * GB, card_gb * GB, settings.gpu_memory_utilization)
    hardware = Hardware(tuple(Core((index,)) for index in range(8)), 8)
    machine = Machine(hardware, devices(settings, 1), lambda device: host_gb * GB if device == "cpu" else free)
    with resolve(settings, {}) as resolved:
        plan = make_plan(resolved, machine, same_times)
        if keeps:
            remember(resolved, machine, plan.layout)
        needs = needs_of(resolved, machine, plan.layout.devices, plan.layout.target.split)
    capacity = plan.capacity
    on_card = sum(
        need.fixed_bytes(capacity.max_sequences, capacity.max_length) + capacity.kv_tokens * need.kv_bytes_per_token
        for need in needs
        if need.on_accelerator
    )
    return plan, on_card


@pytest.mark.parametrize("name", ["Qwen3-32B", "Qwen3.5-35B-A3B", "Llama-3.1-8B"])
@pytest.mark.parametrize("quantization", ["int4", "none"])
@pytest.mark.parametrize("has_draft", [False, True])
def test_a_card_is_filled_and_never_overfilled(shapes, name, quantization, has_draft):
    settings = Settings(shapes[name], shapes["Qwen3-0.6B"] if has_draft else None, quantization=quantization)
    splits = []
    for card_gb in (6, 8, 12, 16, 24, 32, 48):
        plan, on_card = started(settings, card_gb)
        assert plan.layout.target.device == "cuda:0"
        assert on_card + Cuda.WORKSPACE_BYTES <= 0.9 * card_gb * GB
        assert plan.capacity.max_length >= 4096
        splits.append((plan.layout.target.split.host_layers, plan.layout.target.split.host_experts))
    assert has_draft or splits == sorted(splits, reverse=True)
    assert splits[0] > splits[-1]


def test_experts_leave_the_card_first(shapes):
    plan, _ = started(Settings(shapes["Qwen3.5-35B-A3B"], quantization="int4"), 12)
    split = plan.layout.target.split
    assert (split.host_layers, split.host_head) == (0, False)
    assert 20 < split.host_experts < 40
    assert f"cuda:0, with the experts of the first {split.host_experts} layers on 8 cores" in plan.summary
    assert plan.capacity.max_rows == 256


def test_a_draft_takes_the_place_of_some_layers_and_the_mode_changes_nothing(shapes):
    names = (shapes["Qwen3-32B"], shapes["Qwen3-0.6B"])
    alone, _ = started(Settings(names[0], quantization="int4"), 12)
    plans = [started(Settings(*names, mode=mode, quantization="int4"), 12)[0] for mode in ("auto", "ar", "sd", "ssd")]
    [split] = {plan.layout.target.split for plan in plans}
    assert split.host_layers > alone.layout.target.split.host_layers
    assert (plans[3].layout.draft.device, plans[3].speculator) == ("cuda:0", "thread")


def test_the_first_split_is_kept(shapes):
    settings = Settings(shapes["Qwen3-32B"], quantization="int4")
    first, _ = started(settings, 12, keeps=True)
    for card_gb, warning in ((12.4, None), (24, "room for more"), (8, "Less memory is free"), (12, None)):
        plan, _ = started(settings, card_gb, keeps=True)
        assert (plan.layout.target.split == first.layout.target.split) == (card_gb >= 12)
        assert [warning in own for own in plan.warnings] == ([True] if warning else [])


def test_llama_cpps_flags(shapes):
    def split_of(**flags):
        return started(Settings(shapes["Qwen3.5-35B-A3B"], quantization="int4", **flags), 48)[0].layout.target.split

    assert split_of(n_gpu_layers=30) == Split(10)
    assert split_of(n_gpu_layers=99, n_cpu_moe=7) == Split(0, 7)
    assert split_of(n_gpu_layers=0) == Split(40, 0, host_head=True)
    assert not split_of(n_gpu_layers=99)
    with pytest.raises(SaguaroError, match="too large for the memory"):
        started(Settings(shapes["Qwen3-32B"], n_gpu_layers=99), 12)


def test_without_a_card_the_flags_do_nothing_but_warn(target, caplog):
    with LLM(target, n_gpu_layers=1, device="cpu") as llm:
        assert tiny.ids(llm.generate([[1]], SamplingParams(max_tokens=1)))
    assert "do nothing here" in caplog.text


def test_plan_prints_the_layouts(shapes, saguaro):
    flags = ("--draft", shapes["Qwen3-0.6B"], "--gpu", "rtx4070", "--memory", "12", "--quantization", "int4")
    rows = json.loads(saguaro("plan", shapes["Qwen3-32B"], *flags, "--json")[1])["layouts"]
    speeds = {(row["draft on"], row["mode"]): row["predicted"] for row in rows}
    assert speeds["card", "ssd"] > speeds["card", "sd"] > speeds["CPU", "sd"] > speeds["", "ar"]
    assert "the first" in saguaro("plan", shapes["Qwen3-32B"], *flags)[1]
