"""The probe's timings are kept from one start to the next, unless the machine was busy when they were taken."""

import logging
import subprocess
import sys

import pytest

from saguaro import LLM, SamplingParams
from saguaro.tuning import probe, stored
from tests import tiny

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)


@pytest.fixture
def machine(target, draft, plain, tmp_path, monkeypatch):
    """Its probe gives made-up times, and `start` says how many layouts were timed."""
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path))

    class Machine:
        verify_s, draft_s, other_cores, probes = 1e-6, 1e-7, 0.0, 0

        def measure(self, *runners, together):
            self.probes += 1
            return probe.Timing({1: self.verify_s, 32: 2 * self.verify_s}, {1: self.draft_s})

        def start(self):
            self.probes = 0
            with LLM(target, draft) as llm:
                self.mode = llm.mode
                assert tiny.ids(llm.generate("a", PARAMS)) == tiny.ids(plain.generate("a", PARAMS))
            return self.probes

    machine = Machine()
    monkeypatch.setattr(probe, "measure", machine.measure)
    monkeypatch.setattr(stored.LoadMeter, "other_cores", lambda meter: machine.other_cores)
    return machine


def test_the_probe_runs_once_and_again_if_its_file_is_damaged(machine, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "saguaro"):
        assert machine.start() == len(list(tmp_path.glob("probes/*"))) > 0
        assert machine.start() == 0
        next(tmp_path.glob("probes/*")).write_text('{"version": 1, "timing": {"verify_s": {}, "draft_s": {}}}')
        assert machine.start() == 1
    assert sum(message.startswith("Mode ") for message in caplog.messages) == 3


def test_timings_that_the_rounds_contradict_are_taken_again(machine):
    machine.verify_s, machine.draft_s = 10.0, 100.0
    layouts = machine.start()
    assert machine.mode == "ar"
    machine.verify_s, machine.draft_s = 1e-6, 1e-7
    assert (machine.start(), machine.start()) == (layouts, 0)
    assert machine.mode != "ar"


def test_timings_of_a_busy_machine_are_taken_again_once_it_is_quiet(machine):
    machine.other_cores = 2.0
    layouts = machine.start()
    assert machine.start() == 0
    machine.other_cores = 0.1
    assert (machine.start(), machine.start()) == (layouts, 0)


def test_another_program_counts_as_load():
    before_s = stored._others_cpu_s()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert stored._others_cpu_s() - before_s > 0.2
