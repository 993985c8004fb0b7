"""A process that has used an LLM forks. Neither side hangs, and the parent's engine is not disturbed."""

import json
import sys

from tests.processes import running

SCRIPT = """
import gc, os, sys
import torch
from saguaro import LLM, SaguaroError, SamplingParams

target, draft, trace = sys.argv[1:]
params = SamplingParams(seed=1, max_tokens=24)

def text(llm):
    return llm.generate("a", params)[0].outputs[0].text

def use():
    try:
        text(llm)
    except SaguaroError as error:
        assert "forked" in str(error)
    else:
        raise AssertionError("the child ran its parent's engine")

def close():
    stream.close()
    llm.close()
    gc.collect()

def make_another():
    for backend in ("auto", "torch"):
        with LLM(target, threads=2, backend=backend) as own:
            assert text(own)
    torch.ones(1 << 20).exp().sum()

def just_exit():
    pass

torch.set_num_threads(2)
torch.ones(1 << 20).exp().sum()  # OpenMP now has threads
llm = LLM(target, draft, mode="ssd", threads=2, draft_threads=1, lookahead=3, trace=trace)
expected = text(llm)
stream = llm.stream("a", params)
begun = next(stream)

for deed in (use, close, make_another, just_exit):
    child = os.fork()
    if child == 0:
        deed()
        if deed is just_exit:
            sys.exit(0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, deed.__name__

assert begun + "".join(stream) == expected == text(llm)
assert llm._parts.engine.speculator.is_ready
llm.close()
"""


def test_a_fork_works_or_raises(target, draft, tmp_path):
    log, trace = tmp_path / "log", tmp_path / "trace.json"
    with running([sys.executable, "-c", SCRIPT, target, draft, trace], log) as process:
        assert process.wait(120) == 0, log.read_text()
    assert "Traceback" not in log.read_text()
    assert json.loads(trace.read_text())  # no child has closed it
