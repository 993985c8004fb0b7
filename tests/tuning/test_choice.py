"""What auto chooses on described machines. Pass times come from a roofline, not from a clock."""

import math
import os
from functools import partial

import pytest

from saguaro import SaguaroError
from saguaro.config import Settings
from saguaro.kv.batch import TOKEN
from saguaro.kv.pages import PagePool
from saguaro.launch.capacity import Footprint, fit
from saguaro.machine.hardware import Core, Hardware, available_memory_bytes
from saguaro.machine.placement import ON_CPU, devices
from saguaro.policy.forecast import Costs
from saguaro.theory.curves import Curve
from saguaro.tuning import probe
from saguaro.tuning.choice import candidates, choose
from tests.rig import TableRunner

AUTO, CPU = Settings("target", "draft"), [ON_CPU]


def machine(fast, slow=0, smt=False, quota=math.inf):
    cores = [Core((index, 100 + index) if smt else (index,)) for index in range(fast)]
    return Hardware((*cores, *(Core((fast + index,), efficient=True) for index in range(slow))), quota)


def roofline(hardware, bus, layout, draft_size=0.6e9):
    """An 8B target at 16 bits and an int8 draft. A core reads 10 GB/s until the bus is full; a slow one half."""
    speed = {core.cpus[0]: 0.5 if core.efficient else 1 for core in hardware.cores}
    big, small = (sum(sorted(map(speed.get, p.cpus))[-p.threads :]) for p in (layout.target, layout.draft))

    def curve(weights, size, cores, rate, bandwidth):
        # A draft's many small products wait on latency, so it uses few cores well.
        return Curve({r: max(size / min(cores * 10e9, bandwidth), r * weights / (cores * rate)) for r in range(1, 33)})

    left = bus - 2e9 * (layout.mode == "ssd")
    return Costs(curve(8e9, 16e9, big, 60e9, left), curve(draft_size, draft_size, min(small, 4), 200e9, bus))


@pytest.mark.parametrize(
    ("hardware", "bus", "mode"),
    [
        (machine(4), 80e9, "sd"),
        (machine(4, smt=True), 80e9, "sd"),
        (machine(8, smt=True), 200e9, "sd"),
        (machine(12, smt=True), 60e9, "ssd"),
        (machine(8, 8, smt=True), 70e9, "ssd"),
        (machine(16), 80e9, "ssd"),
        (machine(32, smt=True), 200e9, "ssd"),
        (machine(64, smt=True), 300e9, "ssd"),
        (machine(64, smt=True, quota=4.5), 300e9, "sd"),
    ],
)
def test_the_draft_gets_cores_where_the_target_misses_them_less_than_it_would_wait(hardware, bus, mode):
    choice = choose(AUTO, hardware, CPU, partial(roofline, hardware, bus))
    target, draft = choice.layout.target, choice.layout.draft
    assert choice.layout.mode == mode
    assert "predict" in choice.reason
    assert all(cpu < 100 for cpu in target.cpus + draft.cpus)  # never a core's second thread
    if mode == "sd":
        assert target.threads == hardware.usable <= hardware.quota
    else:
        assert not set(target.cpus) & set(draft.cpus)
        assert draft.threads <= target.threads == hardware.usable - draft.threads


def test_a_hybrid_processor_gives_the_draft_its_slow_cores():
    hardware = machine(8, 8, smt=True)
    layout = choose(AUTO, hardware, CPU, partial(roofline, hardware, 70e9)).layout
    assert min(layout.draft.cpus) >= 8
    assert set(range(8)) <= set(layout.target.cpus)


def test_a_draft_that_cannot_pay_is_left_out():
    hardware = machine(4)
    choice = choose(AUTO, hardware, CPU, partial(roofline, hardware, 80e9, draft_size=30e9))
    assert (choice.layout.mode, choice.layout.target.threads) == ("ar", 4)


def test_what_is_given_is_kept_and_few_layouts_are_timed():
    assert len(candidates(AUTO, machine(64), CPU)) == 4
    assert [layout.mode for layout in candidates(AUTO, machine(1), CPU)] == ["sd"]
    given = candidates(Settings("t", "d", threads=5, draft_threads=2), machine(16), CPU)
    assert [(one.target.threads, one.draft.threads) for one in given] == [(5, 5), (5, 2)]


def test_reading_a_hybrid_machine_in_a_container(tmp_path, monkeypatch):
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)}
    files |= {
        "sys/devices/cpu_atom/cpus": "4-5",
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/memory.max": "1000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 3, 5}, raising=False)
    hardware = Hardware.detect(tmp_path)
    assert hardware.cores == (Core((0, 1)), Core((3,)), Core((5,), efficient=True))
    assert hardware.usable == 2
    assert available_memory_bytes(tmp_path) < 1000


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "4:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n1:name=systemd:/a:b",
            "sys/fs/cgroup/cpu/pod/job/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/pod/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu/pod/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/pod/job/memory.limit_in_bytes": "9223372036854771712",
            "sys/fs/cgroup/memory/pod/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/pod/memory.usage_in_bytes": "7000",
            "sys/fs/cgroup/memory/pod/memory.stat": "inactive_file 1\ntotal_inactive_file 600\ntotal_active_file 400",
        },
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/memory.max": "9000",
            "sys/fs/cgroup/pod/memory.current": "7000",
            "sys/fs/cgroup/pod/memory.stat": "anon 6000\ninactive_file 600\nactive_file 400",
        },
        {
            "sys/fs/cgroup/cpu.max": "150000 100000",
            "sys/fs/cgroup/memory.max": "20000",
            "sys/fs/cgroup/memory.high": "9000",
            "sys/fs/cgroup/memory.current": "6000",
        },
    ],
)
def test_a_parent_groups_limits_less_what_others_use(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    assert (Hardware.detect(tmp_path).quota, available_memory_bytes(tmp_path)) == (1.5, 3000)


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        ({}, 0, ["cpu cpu"]),
        ({}, 1, ["cuda:0 cuda:0", "cuda:0 cpu", "cpu cpu", "cpu cuda:0"]),
        ({"device": "cuda", "tensor_parallel_size": 4}, 8, ["cuda:0 cuda:0", "cuda:0 cuda:4", "cuda:0 cpu"]),
        ({"device": "cuda:1", "draft_device": "cpu"}, 2, ["cuda:1 cpu"]),
    ],
)
def test_the_placements_that_a_machine_has(options, gpus, expected):
    settings = Settings("t", "d", **options)
    assert [" ".join(on) for on in devices(settings, gpus, settings.tensor_parallel_size)] == expected


def test_more_ranks_than_gpus():
    with pytest.raises(SaguaroError, match="no device cuda:2: torch sees 2"):
        devices(Settings("t", device="cuda", tensor_parallel_size=4), 2, 4)


@pytest.mark.parametrize(
    ("gpus", "cpu_step_s", "shared_slowdown", "expected"),
    [
        (2, 0.02, 1.9, "ssd cuda:1"),
        (1, 0.02, 1.9, "sd cuda:0"),
        (1, 0.02, 1.1, "ssd cuda:0"),
        (1, 0.002, 1.9, "ssd cpu"),
    ],
)
def test_a_gpu_target_gets_its_draft_wherever_the_times_are_best(gpus, cpu_step_s, shared_slowdown, expected):
    def times(layout):
        slowdown = shared_slowdown if layout.mode == "ssd" and layout.shares_streams else 1
        step_s = cpu_step_s if layout.draft.device == "cpu" else 0.002 * slowdown
        return Costs(Curve({1: 0.018 * slowdown}), Curve({1: step_s}))

    layout = choose(AUTO, machine(16), devices(Settings("t", device="cuda"), gpus), times).layout
    assert f"{layout.mode} {layout.draft.device}" == expected


def test_a_gpu_is_filled_with_kv_and_the_host_is_not():
    def tokens(device):
        needs = [Footprint("t", device, 6000, 10), Footprint("d", device, 1000, 10, branch_tokens=100)]
        return fit(Settings("t"), 4096, needs, {device: 100_000}).kv_tokens

    assert (tokens("cuda:0"), tokens("cpu")) == (92_000 // 20, 93_000 // 40)


def test_states_limit_how_many_sequences_run_at_once():
    needs = [Footprint("t", "cpu", 6000, 1, state_bytes=1000)]
    assert fit(Settings("t"), 4096, needs, {"cpu": 48_000}).max_sequences == 11
    assert fit(Settings("t", max_num_seqs=30), 4096, needs, {"cpu": 48_000}).max_sequences == 30
    with pytest.raises(SaguaroError, match="max_num_seqs is 50, but the free memory cannot hold"):
        fit(Settings("t", max_num_seqs=50), 4096, needs, {"cpu": 48_000})


def test_the_probes_rows_differ_so_that_they_route_differently():
    runner, tokens = TableRunner(PagePool(200, 4), 200), set()
    compute = runner.compute
    runner.compute = lambda batch: tokens.add(len(set(batch.rows[:, TOKEN]))) or compute(batch)
    probe.measure(runner, None, together=False)
    assert tokens >= {1, 2, 4, 8}
