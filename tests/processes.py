"""Processes and hosts for tests. Each ends what it started."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

SAGUARO = [sys.executable, "-m", "saguaro"]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(command, log, **options):
    """Its output and errors go to the file `log`. At the end it is killed, with whatever it started."""
    with open(log, "w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.kill()
        process.wait()
        for child in family:
            if not is_gone(child):
                child.kill()


def announced(process, log, pattern):
    """The first group of `pattern`, once the process has written it."""

    def look():
        found = re.search(pattern, log.read_text())
        assert found or process.poll() is None, log.read_text()
        return found

    return wait_for(look, 120)[1]


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.prefix = ["ip", "netns", "exec", name]

    def ip(self, *arguments):
        subprocess.run(["ip", "-n", self.name, *arguments], check=True)


@contextmanager
def two_hosts():
    """Two new network namespaces, joined by a cable called wire and to nothing else."""
    hosts = [Host(f"saguaro-{os.getpid()}-{index}", f"10.77.0.{index}") for index in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", host.name]).returncode:
                pytest.skip("needs iproute2 and the right to make network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.name])
        hosts[0].ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts[1].name)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "wire")
            host.ip("link", "set", "wire", "up")
            host.ip("link", "set", "lo", "up")
        yield hosts
