"""GPUs that cannot be used, errors of NCCL, and what must stand still while graphs are captured."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.config import Settings
from saguaro.machine.placement import usable_devices
from saguaro.ops.cuda.capture import CaptureGate
from saguaro.parallel.group import Group

FAULTS = {
    "old": ((7, 0), None, "compute capability is 7.0"),
    "full": ((9, 0), torch.OutOfMemoryError("CUDA error: out of memory\nCompile with..."), "out of memory"),
    "no kernels": ((12, 0), RuntimeError("no kernel image is available"), "no kernel image"),
}


@pytest.fixture
def describe(monkeypatch):
    """Has torch list GPUs with these capabilities and these errors."""
    ones = torch.ones

    def described(*cards):
        def on_card(*size, device=None, **options):
            if not str(device).startswith("cuda"):
                return ones(*size, device=device, **options)
            if error := cards[int(device[-1])][1]:
                raise error
            return ones(*size)

        monkeypatch.setattr("saguaro.machine.placement.gpu_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: cards[int(gpu[-1])][0])
        monkeypatch.setattr(torch, "ones", on_card)

    return described


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_that_fails_is_left_out_unless_it_was_asked_for(target, draft, describe, fault, caplog):
    describe(FAULTS[fault])
    said = f"cuda:0 cannot be used: .*{FAULTS[fault][2]}"
    with caplog.at_level(logging.WARNING, "saguaro"), LLM(target, draft, mode="sd", lookahead=2) as llm:
        assert len(llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids) == 3
    assert FAULTS[fault][2] in caplog.text and "runs on the CPU instead" in caplog.text
    for asked in ({"device": "cuda"}, {"draft_device": "cuda:0"}):
        with pytest.raises(SaguaroError, match=said):
            LLM(target, draft, **asked)


def test_only_the_placements_with_that_gpu_go(describe):
    describe(((9, 0), None), FAULTS["full"])
    assert usable_devices(Settings("any"))[:2] == [("cuda:0", "cuda:0"), ("cuda:0", "cpu")]
    assert usable_devices(Settings("any"), local_ranks=2)[0] == ("cpu", "cpu")
    describe(FAULTS["old"])
    assert usable_devices(Settings("any", backend="torch"))[0] == ("cuda:0", "cuda:0")


def test_an_error_of_nccl_is_not_taken_for_a_lost_rank():
    store = distributed.HashStore()
    group = Group(store, 0, 1, "127.0.0.1", lambda error: None)
    try:
        with pytest.raises(SaguaroError, match=r"NCCL failed on rank 0 .* Duplicate GPU detected"):  # noqa: SIM117
            with group._watched(uses_nccl=True):
                raise distributed.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected")
    finally:
        group.close()


def test_a_capture_waits_for_work_and_holds_back_more_and_the_collector():
    gate, events = CaptureGate(), []
    is_capturing, may_finish = threading.Event(), threading.Event()

    def capture():
        with gate.capturing():
            events.append(("capture", gc.isenabled()))
            is_capturing.set()
            may_finish.wait()
            events.append("captured")

    def work():
        with gate.working():
            events.append("later work")

    with ThreadPoolExecutor(2) as threads:
        with gate.working():
            threads.submit(capture)
            is_capturing.wait(0.5)
            events.append("work")
        is_capturing.wait()
        later = threads.submit(work)
        threading.Event().wait(0.05)
        may_finish.set()
        later.result()
    assert events == ["work", ("capture", False), "captured", "later work"]
    assert gc.isenabled()
