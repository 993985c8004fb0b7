"""The speculator's process: where it starts from, how it is replaced, and that it never stays behind."""

import logging
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from saguaro import LLM, SamplingParams
from saguaro.checkpoints.weight_file import WeightFile
from saguaro.machine.placement import Layout
from tests import tiny
from tests.processes import SAGUARO, announced, is_gone, running, wait_for

LONG = SamplingParams(max_tokens=120, seed=1, ignore_eos=True)


def script(target, then):
    return f"from saguaro import *\nllm = LLM({target!r}, {target!r}, mode='ssd')\n{then}\n"


COUNT_HITS = "print('hits', llm.generate('a', SamplingParams(max_tokens=30, ignore_eos=True))[0].stats.cache_hits > 0)"


def test_a_script_needs_no_main_guard_and_no_close(target, tmp_path):
    (tmp_path / "job.py").write_text(script(target, COUNT_HITS))
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hits True\n", "")


def test_a_notebook(target):
    manager, client = start_new_kernel()
    shown = []
    try:
        client.execute_interactive(script(target, COUNT_HITS), output_hook=shown.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "hits True" in "".join(message["content"].get("text", "") for message in shown)


@pytest.mark.parametrize("when", ["loading", "ready", "paused"])
def test_the_child_does_not_outlive_a_killed_parent(target, when):
    code = script(target, "print(flush=True); import time; time.sleep(300)")
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        try:
            if when != "loading":
                parent.stdout.readline()
            children = psutil.Process(parent.pid).children
            [child] = wait_for(lambda: [one for one in children() if not is_gone(one) and "-P" in one.cmdline()])
            if when == "paused":
                child.suspend()
                wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        finally:
            parent.kill()
    wait_for(lambda: is_gone(child), 20)


@pytest.mark.fallback
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_decoding_goes_on_and_speculation_comes_back(target, plain, blow, caplog):
    with LLM(target, target, mode="ssd", draft_quantization="none", lookahead=3, backup="draft") as llm:
        child = tiny.child_of(llm)
        stream = llm.stream("a", LONG)
        text = next(stream)
        os.kill(child.pid, blow)
        with caplog.at_level(logging.WARNING):
            text += "".join(stream)
        assert text == plain.generate("a", LONG)[0].outputs[0].text
        assert "Decoding goes on without it" in caplog.text
        assert child.poll() is not None
        wait_for(lambda: llm.generate("a", LONG)[0].stats.tokens_per_round > 3.9)
        replacement = tiny.child_of(llm)
    assert replacement.poll() is not None


def test_the_child_survives_the_thread_that_started_it_and_ends_with_the_llm(target):
    made = []
    thread = threading.Thread(target=lambda: made.append(LLM(target, target, mode="ssd")))
    thread.start()
    thread.join()
    assert made[0].generate("a", LONG)[0].stats.cache_hits > 0
    child = tiny.child_of(made.pop())
    assert child.poll() is not None


def test_a_system_without_linux_calls(target, plain, monkeypatch):
    for name in ("os.sched_getaffinity", "os.sched_setaffinity", "mmap.MADV_HUGEPAGE"):
        monkeypatch.delattr(name, raising=False)
    with LLM(target, target, mode="ssd") as llm:
        assert tiny.ids(llm.generate("a", LONG)) == tiny.ids(plain.generate("a", LONG))


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2 or sys.platform != "linux", reason="needs two cores to pin")
def test_the_child_has_cores_of_its_own_and_the_caller_keeps_its_affinity(target):
    before = os.sched_getaffinity(0)
    with LLM(target, target, mode="ssd") as llm:
        llm.generate("a", LONG)
        assert os.sched_getaffinity(tiny.child_of(llm).pid) < before
    assert os.sched_getaffinity(0) == before


def test_a_speculator_that_shares_the_device_is_a_thread(target, draft, plain, monkeypatch):
    monkeypatch.setattr(Layout, "shares_streams", True)
    before = psutil.Process().children()
    with LLM(target, draft, mode="ssd", lookahead=3) as llm:
        [result] = llm.generate("a", LONG)
        [thread] = [thread for thread in threading.enumerate() if thread.name == "speculator"]
        assert psutil.Process().children() == before
    assert tiny.ids([result]) == tiny.ids(plain.generate("a", LONG))
    assert result.stats.cache_hits > 0
    assert not thread.is_alive()


def test_ctrl_c_waits_for_the_round_and_leaves_the_engine_usable(speculative, plain, monkeypatch):
    engine = tiny.engine_of(speculative)
    commit, done = engine._commit, []

    def commit_and_press(*args):
        done.append(commit(*args))
        if len(done) == 1:
            signal.raise_signal(signal.SIGINT)
        return done[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "_commit", commit_and_press)
        speculative.generate(["a", "b"], LONG)
    assert len(done) == 2
    assert not engine.is_busy
    assert tiny.ids(speculative.generate("a", LONG)) == tiny.ids(plain.generate("a", LONG))


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("when", ["loading", "decoding"])
def test_an_interrupted_command_leaves_no_process_and_no_half_written_file(target, tmp_path, blow, when):
    log, scratch = tmp_path / "log", tmp_path / "scratch"
    scratch.mkdir()
    options = ["--mode", "ssd", "--lookahead", 3, "--quantization", "int8", "--ignore-eos", "--n", 900]
    environment = os.environ | {"SAGUARO_CACHE_DIR": str(scratch), "TMPDIR": str(scratch)}
    # A test run in the background would otherwise pass on that it ignores Ctrl-C.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with running(
        [*SAGUARO, "generate", target, "a", "--draft", target, *options], log, env=environment, preexec_fn=heeding
    ) as parent:
        announced(parent, log, "(Loading)" if when == "loading" else "(Mode ssd)")
        [child] = psutil.Process(parent.pid).children()
        parent.send_signal(blow)
        assert parent.wait(30) == (130 if blow == signal.SIGINT else -blow)
        wait_for(lambda: is_gone(child), 10)
    assert "Traceback" not in log.read_text()
    for path in filter(Path.is_file, scratch.rglob("*")):
        assert WeightFile(path).is_intact()


def test_an_interrupt_that_lands_in_a_finaliser_still_ends_the_command():
    script = """
import signal, time
from saguaro.cli.main import app, main

class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

@app.command()
def work():
    Interrupted()
    time.sleep(20)

signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "work"], capture_output=True, text=True)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr


def test_an_interrupt_does_not_wait_for_ever_on_a_tokenizer_that_is_stuck(target):
    script = f"""
import threading
from saguaro.config import Settings
from saguaro.launch import resolve
resolve.PATIENCE_S = 0.01
resolve.load_tokenizer = lambda target: threading.Event().wait()
with resolve.resolve(Settings({str(target)!r}), {{}}):
    raise SystemExit(130)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 130


@pytest.mark.fallback
def test_a_restart_that_fails_does_not_take_the_engine_with_it(target, draft, plain, monkeypatch):
    monkeypatch.setattr(Layout, "shares_streams", True)
    with LLM(target, draft, mode="ssd", lookahead=3) as llm:
        with monkeypatch.context() as patch:
            patch.setattr("saguaro.launch.drafting.make_ahead", None)
            tiny.engine_of(llm).speculator.shutdown()
            assert tiny.ids(llm.generate("a", LONG)) == tiny.ids(plain.generate("a", LONG))
        wait_for(lambda: llm.generate("a", LONG)[0].stats.cache_hits)
