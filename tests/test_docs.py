"""Runs every example in the README and the docs, a page at a time, with tiny models standing in."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import pytest

from benchmarks.__main__ import scripts
from benchmarks.figure_commands import Inputs, figures
from saguaro import SamplingParams
from saguaro.config import Settings
from tests.models.test_gguf import write
from tests.processes import announced, running

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, oracle, target, draft, tmp_path):
    stand_ins = {
        r"[\w/.-]+(-GGUF:\w+|\.gguf)": write(oracle, tmp_path / "model.gguf"),
        r"[\w-]+/[\w.-]+-(1\.7B|70B)-Instruct": target,
        r"[\w-]+/[\w.-]+-(135M|1B)-Instruct": draft,
        r"cuda:\d": "cpu",
        r"\b(0\.0\.0\.0|spare-host|first-host)\b": "127.0.0.1",
        r"--nnodes 2 --nproc-per-node 2": "--nnodes 1 --nproc-per-node 2",
        r"--tensor-parallel-size 4": "--tensor-parallel-size 2",
        **{rf"\b{port}\b": free_port() for port in (8000, 7461, 29500)},
        # Installing is the job of check-install and of CI itself. These only check that the command makes sense.
        r"(?m)^make ": f"make -n -C {ROOT} ",
        r'(?m)^pip install "\.(\[.*\])"': rf'pip install -q --dry-run --no-index --no-build-isolation "{ROOT}\1"',
    }
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    place = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL}
    with ExitStack() as stack:
        for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
            assert language in ("sh", "python", "text")
            for pattern, stand_in in stand_ins.items():
                code = re.sub(pattern, str(stand_in), code)
            environment |= dict(re.findall(r"(?m)^export (\w+)=(\S+)", code))
            if language == "sh" and re.search(r"(?m)^saguaro (serve|speculator)", code):
                server = stack.enter_context(running(["bash", "-ec", code], tmp_path / "log", **place))
                announced(server, tmp_path / "log", "(Serving|Listening)")
            elif language != "text":
                command = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
                done = subprocess.run([*command, "-c", code], capture_output=True, text=True, **place)
                assert done.returncode == 0, f"{code}\n{done.stderr}"


def test_benchmark_commands_name_real_flags():
    commands = re.findall(r"`python -m (benchmarks[\w.]+)([^`]*)`", "".join(page.read_text() for page in PAGES))
    assert len(commands) > 8
    for module, arguments in commands:
        path = ROOT / module.replace(".", "/")
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert all(f'"{flag}"' in source for flag in re.findall(r"--\w[\w-]*", arguments.partition(" -- ")[0])), module


def test_every_benchmark_is_listed_and_cited_and_has_the_flags_that_its_figure_gives_it():
    text = "".join(page.read_text() for page in PAGES)
    listed = scripts()
    assert [name for name in listed if name not in text and f"{name.replace('.', '/')}.py" not in text] == []
    inputs = Inputs(["a", "b"], "gguf", "env", "ik", Path("out"))
    for commands in figures(inputs).values():
        for module, *words in (shlex.split(command.partition(" -- ")[0]) for command in commands):
            if module.startswith("benchmarks."):
                assert module in listed
                source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
                assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []


def test_links_lead_somewhere_and_every_option_is_described():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
        for path in re.findall(r"`((?:\w+/)+\w+\.(?:py|h|cpp))`", page.read_text()):
            assert (ROOT / path).exists() or (ROOT / "src/saguaro" / path).exists(), (page.name, path)
    usage = (ROOT / "docs/usage.md").read_text()
    assert [
        field.name for field in (*fields(Settings), *fields(SamplingParams)) if f"`{field.name}`" not in usage
    ] == []
