"""Saguaro removes or replaces only what it wrote, and keeps its cache private."""

import json
import shutil
from pathlib import Path

import pytest

from saguaro import LLM, SaguaroError
from tests import tiny

SHORT = ["--max-tokens", 2]
BENCH = ["--num-prompts", 1, *SHORT]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fill_cache(saguaro, target, cache, out):
    def run():
        assert saguaro("generate", target, "hi", *SHORT, "--draft", "ngram", "--output", out)[0] == 0
        assert {path.parent.name for path in files_in(cache)} >= {"weights", "probes", "digests"}

    return run


def test_a_users_files_in_the_cache_are_not_listed_counted_or_removed(saguaro, draft, cache, fill_cache, monkeypatch):
    for kind in ("weights", "probes", "digests"):
        for name in ("my-finetune/model.safetensors", "notes.txt", "a" * 24, f"{'b' * 24}/x", "x.12345678.partial"):
            (cache / kind / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / kind / name).write_bytes(b"mine" * 100)
        (cache / kind / ("c" * 24)).symlink_to("notes.txt")
    theirs = files_in(cache)
    modes = [path.stat().st_mode for path in theirs]
    assert len(saguaro("cache", "list")[1].splitlines()) == 1

    fill_cache()
    [entry] = [path for path in files_in(cache / "weights") if path not in theirs]
    monkeypatch.setenv("SAGUARO_CACHE_LIMIT_GB", str(1.5 * entry.stat().st_size / 1e9))
    tiny.runner_for(draft)
    assert not entry.exists()
    assert theirs.items() < files_in(cache).items()

    entry.with_name(f"{entry.name}.k1ll3d_9.partial").write_bytes(b"half")
    assert saguaro("cache", "clear")[0] == 0
    assert files_in(cache) == theirs
    assert [path.stat().st_mode for path in theirs] == modes


def test_the_cache_is_private_and_so_becomes_an_older_one(draft, cache, fill_cache):
    fill_cache()
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))
    for path in files_in(cache):
        path.chmod(0o644)
    tiny.runner_for(draft)
    assert not any(path.stat().st_mode & 0o077 for path in files_in(cache))


@pytest.mark.parametrize("flag", ["--trace", "--round-log", "--output"])
def test_no_flag_replaces_a_file_of_another_kind(saguaro, target, tmp_path, flag):
    model = shutil.copytree(target, tmp_path / "model")
    released = Path(__file__).parents[1] / "released" / "files"
    other_kind = shutil.copy(released / ("rounds.jsonl" if flag == "--output" else "results.jsonl"), tmp_path)
    (tmp_path / "link").symlink_to(other_kind)
    (tmp_path / "chrome.json").write_text('[\n{"pid": 1, "ph": "X"}]')
    (tmp_path / "broken.json").write_text('{"version": 2, // mine')
    (tmp_path / "film.mp4").write_bytes(b"\0\0\0 ftypisom")
    before = files_in(tmp_path)
    command = ["bench", model, *BENCH] if flag == "--round-log" else ["generate", model, "hi", *SHORT]
    for path in (other_kind, "link", "chrome.json", "broken.json", "film.mp4", model / "model.safetensors", model):
        code, _, errors = saguaro(*command, flag, tmp_path / path)
        assert (code, files_in(tmp_path)) == (1, before)
        assert errors.count("Error: ") == 1


def test_a_trace_and_a_round_log_replace_their_own_kind(saguaro, target, tmp_path):
    trace, log = tmp_path / "trace.json", tmp_path / "rounds.jsonl"
    for _ in range(2):
        assert saguaro("generate", target, "hi", *SHORT, "--trace", trace)[0] == 0
        assert saguaro("bench", target, *BENCH, "--round-log", log)[0] == 0
    assert [event["name"] for event in json.loads(trace.read_text())].count("prefill") == 1
    kept = log.read_bytes()
    assert sum(bool(json.loads(line)["round"]["sequences"]) for line in kept.splitlines()) == 1
    assert saguaro("bench", tmp_path / "no-model", "--round-log", log)[0] == 1
    assert log.read_bytes() == kept


def test_two_flags_cannot_name_one_file(saguaro, target, tmp_path, out):
    (tmp_path / "link").symlink_to(out)
    code, _, errors = saguaro("generate", target, "hi", *SHORT, "--output", out, "--trace", tmp_path / "link")
    assert (code, out.exists()) == (1, False)
    assert "--output and --trace are the same file" in errors


def test_two_engines_cannot_write_one_trace(target, out):
    with LLM(target, trace=out), pytest.raises(SaguaroError, match="another run is writing"):
        LLM(target, trace=out)
    assert len(json.loads(out.read_text())) == 2
