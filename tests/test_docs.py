"""Runs every example in the README and the docs, a page at a time, with tiny models standing in."""

import argparse
import importlib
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
import typer

from benchmarks.__main__ import scripts
from benchmarks.figure_commands import Inputs, figures
from saguaro import SamplingParams
from saguaro.cli.main import app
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


class Parsed(Exception):
    pass


@pytest.fixture
def parse(monkeypatch):
    """Runs what follows `python -m` as far as the end of its parser, which exits if the command is wrong."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parser.allow_abbrev = False
        parse_args(parser)
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)

    def parse(command):
        module, *arguments = shlex.split(command)
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        imported = importlib.import_module(module)
        if hasattr(imported, "__path__"):
            imported = importlib.import_module(f"{module}.__main__")
        with pytest.raises(Parsed):
            imported.main()

    return parse


def test_the_benchmark_commands_in_the_docs_parse(parse):
    text = "".join(page.read_text() for page in PAGES)
    commands = re.findall(r"`python -m ((?:benchmarks|examples)\.[^`]+)`", text)
    assert len(commands) > 8
    for command in commands:
        parse(command)


def test_the_commands_behind_the_figures_parse(parse):
    saguaro = typer.main.get_command(app)
    for commands in figures(Inputs(["a", "b"], "gguf", "env", "ik", Path("out"))).values():
        for command in commands:
            if command.startswith(("benchmarks.", "examples.")):
                parse(command)
            elif command.startswith("saguaro "):
                _, name, *arguments = shlex.split(command)
                saguaro.commands[name].make_context(name, arguments)


def test_a_misspelt_flag_does_not_parse(parse):
    with pytest.raises(SystemExit):
        parse("benchmarks.cpu.overhead --quantisation int8")


def test_every_benchmark_is_cited():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in scripts() if name not in text and f"{name.replace('.', '/')}.py" not in text] == []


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
