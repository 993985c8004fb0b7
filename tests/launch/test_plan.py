"""Plans for described machines. The models are configs without weights, so none can have been loaded."""

import subprocess
import sys

import pytest
import transformers

from saguaro.config import Settings
from saguaro.errors import CapacityError, OptionError
from saguaro.launch.fitting import Machine
from saguaro.launch.plan import make_plan
from saguaro.launch.resolve import resolve
from saguaro.machine.hardware import Core, Hardware
from saguaro.machine.placement import Devices, devices
from saguaro.policy.forecast import Costs
from saguaro.theory.curves import Curve
from tests import tiny

GB = 10**9


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """A target of 14 GB and a draft of 0.3 GB."""
    folders = []
    for hidden, layers in ((4096, 32), (512, 12)):
        folder = tmp_path_factory.mktemp("config")
        transformers.LlamaConfig(hidden_size=hidden, num_hidden_layers=layers).save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        folders.append(str(folder))
    return folders


def same_times(layout):
    return Costs(Curve({1: 0.020, 100: 0.022}), Curve({1: 0.003, 100: 0.003}))


def plan_for(settings, gpus=0, gpu_bytes=80 * GB, host_bytes=64 * GB, measure=same_times, placements=None):
    hardware = Hardware(tuple(Core((index,)) for index in range(16)), 16)
    placements = placements or devices(settings, gpus)
    machine = Machine(hardware, placements, lambda device: host_bytes if device == "cpu" else gpu_bytes)
    with resolve(settings, {}) as resolved:
        return make_plan(resolved, machine, measure)


@pytest.mark.parametrize(
    ("mode", "gpus", "speculator", "draft_device"),
    [
        ("ar", 0, "none", "cpu"),
        ("sd", 0, "inline", "cpu"),
        ("ssd", 0, "process", "cpu"),
        ("ssd", 1, "thread", "cuda:0"),
        ("ssd", 2, "process", "cuda:1"),
    ],
)
def test_a_named_mode_and_lookahead_need_no_timing(names, mode, gpus, speculator, draft_device):
    plan = plan_for(Settings(*names, mode=mode, lookahead=4), gpus)
    assert (plan.layout.mode, plan.speculator, plan.draft.placement.device) == (mode, speculator, draft_device)
    assert plan.tree_config.depth == (0 if mode == "ar" else 4)
    assert not plan.may_pause
    assert not plan.draft.skims


def test_auto_drafts_ahead_where_the_target_does_not_miss_the_cores(names):
    plan = plan_for(Settings(*names, max_model_len=1024, kv_cache_tokens=4096))
    assert plan.may_pause
    summary, *rest = str(plan).splitlines()
    assert summary.startswith("Mode ssd on 14 cores + 2 cores for the draft: timed passes predict")
    assert rest == [
        "Speculator: process, with proposals of up to 127 tokens, 12 deep.",
        "KV cache: 4096 tokens, for 32 sequences of up to 1024.",
    ]


def test_a_target_with_no_room_on_the_gpu_moves_to_the_cpu_or_is_refused(names):
    plan = plan_for(Settings(names[0]), gpus=1, gpu_bytes=GB // 10)
    assert plan.layout.target.device == "cpu"
    [warning] = plan.warnings
    assert warning.endswith("It runs on the CPU instead.")
    with pytest.raises(CapacityError, match="too large for the memory"):
        plan_for(Settings(names[0]), gpus=1, gpu_bytes=4 * GB, host_bytes=4 * GB)


def test_apples_gpu_is_sized_as_an_accelerator(names):
    settings = Settings(*names, mode="ssd", lookahead=4, max_num_seqs=1, max_model_len=1024)
    cpu, cuda, mps = (plan_for(settings, placements=[Devices(name, name)]) for name in ("cpu", "cuda:0", "mps"))
    for plan in (cuda, mps):
        assert plan.capacity.max_rows == 2048
        assert plan.min_pass_rows is None
        # It takes its memory at once, so it holds two contexts where a CPU has thirty-two.
        assert plan.capacity.kv_tokens == cpu.capacity.kv_tokens // 16
    assert (cuda.speculator, mps.speculator) == ("thread", "process")


def test_planning_for_a_gpu_does_not_import_torch(names):
    program = f"""
import sys
from saguaro.config import Settings
from saguaro.launch.fitting import Machine
from saguaro.launch.plan import make_plan
from saguaro.launch.resolve import resolve
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import devices

settings = Settings(*{names!r}, mode="ssd", lookahead=4)
with resolve(settings, {{}}) as resolved:
    plan = make_plan(resolved, Machine(Hardware.detect(), devices(settings, 2), lambda device: 80 * 10**9), None)
print(plan.layout.draft.device, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cuda:1 False\n"


def test_a_token_is_never_shown(names):
    assert "hf_secret" not in repr(plan_for(Settings(names[0], hf_token="hf_secret")))
    with pytest.raises(OptionError, match=r"^hf_token must be text$"):
        Settings(names[0], hf_token=b"hf_secret")
