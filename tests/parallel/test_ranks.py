"""Tensor parallelism with gloo and the native kernels."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import psutil
import pytest
import torch

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.parallel import group
from tests import tiny
from tests.parallel import job
from tests.processes import SAGUARO, announced, is_gone, running, two_hosts, wait_for

decode = cache(job.decode)


@pytest.mark.parametrize(("ranks", "options"), [(2, {"quantization": "int8"}), (2, {"backend": "torch"}), (4, {})])
def test_logits_match_one_rank(tmp_path, ranks, options):
    # Four ranks share two KV heads, and neither the vocabulary nor the MLP's blocks divide evenly.
    shape = {"head_dim": 16, "intermediate_size": 160, "vocab_size": 267, "attention_bias": True, "mlp_bias": True}
    folder, logits = tiny.save(tiny.random_model(**shape), tmp_path), []
    for size in (1, ranks):
        with LLM(folder, tensor_parallel_size=size, **options) as llm:
            logits.append(tiny.all_logits(tiny.engine_of(llm).verifier.runner, range(0, 267, 13)))
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_modes_agree_to_the_bit(target, draft, ranks):
    plain = decode(target, draft, "ar", ranks)
    assert [decode(target, draft, mode, ranks) for mode in ("sd", "ssd")] == [plain, plain]
    assert [tokens for tokens, _ in plain] == [tokens for tokens, _ in decode(target, draft, "ar", 1)]


def torchrun(stack, hosts, folder, ranks, *arguments):
    started = []
    for index, host in enumerate(hosts):
        node = ["--nnodes=2", f"--node-rank={index}", f"--master-addr={hosts[0].address}", "--master-port=29500"]
        launcher = [*host.prefix, sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks // 2}"]
        log = folder / f"{index}.log"
        started.append((stack.enter_context(running([*launcher, *node, "-m", *arguments], log)), log))
    return started


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "ranks"), [("ssd", 2), ("sd", 4)])
def test_across_two_hosts_under_torchrun(target, draft, tmp_path, mode, ranks):
    with two_hosts() as hosts, ExitStack() as stack:
        started = torchrun(stack, hosts, tmp_path, ranks, "tests.parallel.job", target, draft, mode, ranks)
        result = json.loads(announced(*started[0], r"result: (.*)\n"))
        assert [process.wait(60) for process, _ in started] == [0, 0]
    assert result == decode(target, draft, "ar", ranks)


def test_heads_that_do_not_divide(target):
    with pytest.raises(SaguaroError, match=r"4 attention heads .* among 3 ranks; tensor_parallel_size can be 1, 2, 4"):
        LLM(target, tensor_parallel_size=3)


def test_a_killed_rank_ends_every_rank_even_while_idle(target, tmp_path):
    log = tmp_path / "log"
    with running([*SAGUARO, "chat", target, "--tensor-parallel-size", 4], log, stdin=subprocess.PIPE) as leader:
        announced(leader, log, "(4 ranks)")
        others = psutil.Process(leader.pid).children()
        others[1].kill()
        assert leader.wait(20) == 1
        wait_for(lambda: all(map(is_gone, others)), 20)
        leader.stdin.close()
    assert len(others) == 3
    assert "Error: rank 0 of 4 lost another rank" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_frozen_rank_is_an_error_in_bounded_time(target, monkeypatch):
    monkeypatch.setattr(group, "SILENCE_S", 3)
    before = set(psutil.Process().children())
    with LLM(target, tensor_parallel_size=2) as llm:
        [other] = set(psutil.Process().children()) - before
        stream = llm.stream("a", SamplingParams(ignore_eos=True))
        next(stream)
        os.kill(other.pid, signal.SIGSTOP)
        for attempt in (lambda: list(stream), lambda: llm.generate("a")):
            with pytest.raises(SaguaroError, match="lost another rank"):
                attempt()
    assert is_gone(other)
