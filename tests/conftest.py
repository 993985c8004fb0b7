import io
import logging
import sys

import pytest
import transformers
from hypothesis import HealthCheck, settings

from saguaro import LLM
from saguaro.cli.main import main
from saguaro.transport.remote import RemoteSpeculator
from tests import tiny

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAGUARO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_silent_fallback(request, monkeypatch):
    """Without its speculator the engine gives the same text, so most tests would not notice that it had died."""
    failures, give_up = [], RemoteSpeculator._give_up

    def noted(speculator, reason):
        failures.append(reason)
        give_up(speculator, reason)

    monkeypatch.setattr(RemoteSpeculator, "_give_up", noted)
    if not request.node.get_closest_marker("fallback"):
        # A busy machine may be slow, which is no failure.
        monkeypatch.setattr("saguaro.transport.remote.MIN_DEADLINE_S", 60.0)
    yield
    assert request.node.get_closest_marker("fallback") or not failures, f"the speculator failed: {failures}"


@pytest.fixture(scope="session")
def oracle():
    """The tiny target, as transformers runs it."""
    return tiny.random_model()


@pytest.fixture(scope="session")
def target(oracle, tmp_path_factory):
    return tiny.save(oracle, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(oracle, tmp_path_factory):
    return tiny.save(tiny.perturbed(oracle), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def plain(target):
    with LLM(target, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="session", params=["sd", "ssd", "ssd-tree"])
def speculative(request, target, draft):
    mode, _, tree = request.param.partition("-")
    with LLM(target, draft, mode=mode, lookahead=3, tree_nodes=8 if tree else None) as llm:
        yield llm


@pytest.fixture(scope="session", params=["sd", "ssd"])
def self_drafted(request, target):
    """The target as its own draft, which forces long runs."""
    with LLM(target, target, mode=request.param, draft_quantization="none", lookahead=5, backup="draft") as llm:
        yield llm


@pytest.fixture
def saguaro(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit code, output and errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["saguaro", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(logging.getLogger("saguaro"), "handlers", [])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
