"""The Dockerfile and the systemd unit, as far as they can be checked without Docker or a running systemd."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from saguaro.cli.main import app
from saguaro.extras import EXTRAS

ROOT = Path(__file__).parents[1]
DOCKERFILE, UNIT = ((ROOT / "deploy" / name).read_text() for name in ("Dockerfile", "saguaro.service"))


def test_their_commands_parse():
    entry_point = json.loads(re.search(r"ENTRYPOINT (.*)", DOCKERFILE)[1])
    for _, name, *arguments in (entry_point, shlex.split(re.search(r"ExecStart=(.*)", UNIT)[1])):
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).command.name == "serve"


def test_the_image_has_what_its_build_needs():
    copied = {name for line in re.findall(r"COPY ([^-].*) \S+", DOCKERFILE) for name in line.split()}
    assert copied == set(re.findall(r"!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    assert set(re.search(r"/source\[(.*)\]", DOCKERFILE)[1].split(",")) <= set(EXTRAS)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "saguaro.service").write_text(UNIT.replace("/opt/saguaro/bin/saguaro", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "saguaro.service"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
