"""Files that the first release stored, with the tiny models. Each must open whole."""

import json
import re
import shutil
from pathlib import Path

import pytest

from saguaro import SaguaroError
from saguaro.cli.batch.provenance import weights_name
from saguaro.config import Settings
from saguaro.storage import cache_path
from saguaro.transport import protocol
from saguaro.tuning import probe
from saguaro.tuning.stored import remembered

FILES = Path(__file__).with_name("files")
SAMPLING = "--seed 1 --max-tokens 12 --repetition-penalty 1.3 --frequency-penalty 0.4 --presence-penalty 0.2"


def test_a_result_file_resumes_and_a_seed_still_gives_its_tokens(saguaro, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("target").symlink_to(target)
    stored = (FILES / "results.jsonl").read_text().splitlines()
    Path("out.jsonl").write_text(stored[0] + "\n")
    flags = [*SAMPLING.split(), "--logit-bias", "7=2", "--top-p", 0.9, "--output", "out.jsonl"]
    code, _, errors = saguaro("generate", "target", "--prompts", FILES / "prompts.txt", *flags)
    assert (code, errors.count("cannot tell what weights made them")) == (0, 1)
    resumed = Path("out.jsonl").read_text().splitlines()
    assert resumed[0] == stored[0]
    for now, then in zip(resumed, stored, strict=True):
        for output, kept in zip(json.loads(now)["outputs"], json.loads(then)["outputs"], strict=True):
            assert {field: output[field] for field in kept} == kept  # later releases may add fields


def test_a_whole_result_file_is_left_as_it_is_but_a_failure_in_it_is_done_again(saguaro, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("target").symlink_to(target)
    stored, out = (FILES / "results.jsonl").read_bytes(), Path("out.jsonl")
    flags = [*SAMPLING.split(), "--logit-bias", "7=2", "--top-p", 0.9, "--output", out]
    command = ["generate", "target", "--prompts", FILES / "prompts.txt", *flags]
    out.write_bytes(stored)
    assert "3 of 3 results, 0 of them new" in saguaro(*command)[2]
    assert "another prompt, model or sampling" in saguaro(*command, "--system", "Be brief.")[2]
    assert out.read_bytes() == stored

    out.write_bytes(stored.replace(b'"finish_reason": "length"', b'"finish_reason": "error"', 1))
    assert "3 of 3 results, 1 of them new" in saguaro(*command)[2]
    assert [json.loads(line)["version"] for line in out.read_bytes().splitlines()] == [2, 1, 1]
    assert "3 of 3 results, 0 of them new" in saguaro(*command)[2]


@pytest.fixture
def resume(saguaro, target, tmp_path):
    """Runs these lines of prompts-2.jsonl over its stored results. Gives the answers by id, and the errors."""
    prompts, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    # The tiny model's files name the libraries that saved them, so their digest is not the same everywhere.
    weights = weights_name(Settings(target))
    out.write_text(re.sub(r'"weights": "\w+"', f'"weights": "{weights}"', (FILES / "results-2.jsonl").read_text()))
    lines = (FILES / "prompts-2.jsonl").read_text().splitlines()

    def run(rows, *flags):
        prompts.write_text("\n".join(lines[row] for row in rows))
        errors = saguaro("generate", target, "--prompts", prompts, "--output", out, "--seed", 1, *flags)[2]
        return {result["id"]: result["outputs"] for result in map(json.loads, out.read_bytes().splitlines())}, errors

    return run


def test_results_of_version_2_resume_but_one_cut_under_a_grammar_fails(resume):
    answers, errors = resume(range(4), "--max-tokens", 5, "--cache-salt", "t", "--no-cache-prompt")
    assert ("3 of 4 results, 0 of them new" in errors, answers["c"]) == (True, [])
    assert "2 of 2 results, 0 of them new" in resume([3, 1], "--max-tokens", 5)[1]
    assert "longer than --max-model-len" in resume([3, 1], "--max-tokens", 5, "--max-model-len", 20)[1]
    assert "another prompt, model or sampling" in resume([3, 1], "--max-tokens", 5, "--top-k", 2)[1]


@pytest.mark.parametrize("is_resumed_first", [False, True])
def test_results_of_version_2_take_a_higher_limit(resume, is_resumed_first):
    if is_resumed_first:
        resume(range(4), "--max-tokens", 5)
    flags = ["--max-tokens", 20, "--data-field", "documents"]
    answers, errors = resume(range(4), *flags)
    assert ("4 of 4 results, 3 of them new" in errors, answers["c"][0]["text"]) == (True, "yes, and more")
    assert "4 of 4 results, 0 of them new" in resume(range(4), *flags)[1]


def test_a_round_log(saguaro):
    report = json.loads(saguaro("plan", "--run", FILES / "rounds.jsonl", "--json")[1])
    assert (report["rates"]["lookahead"], report["rates"]["budget"]) == (5, 18)
    assert {row["mode"] for row in report["recorded"]} == {"sd", "ssd"}
    assert all(row["predicted"] > 0 < row["measured"] for row in report["recorded"])


def test_a_round_log_of_version_2_gives_the_figures_that_it_gave_its_release(saguaro):
    """Its proposals are trees, whose acceptance comes from the counts that version 3 moved."""
    report = json.loads(saguaro("plan", "--run", FILES / "rounds-2.jsonl", "--json")[1])
    rates = {"acceptance": 0.5, "hit_rate": 0.375, "lookahead": 6, "budget": 8}
    assert {name: report["rates"][name] for name in rates} == rates
    speeds = {row["mode"]: (round(row["predicted"]), round(row["measured"])) for row in report["recorded"]}
    assert speeds == {"ar": (4304, 3368), "sd": (1002, 341), "ssd": (551, 216)}


def test_plan_still_prints_every_key(saguaro):
    stored = json.loads((FILES / "plan.json").read_text())
    flags = ["--verify-ms", 18, "--draft-ms", 2.7, "--acceptance", 0.8, "--batch", 1, "--json"]
    report = json.loads(saguaro("plan", *flags)[1])
    assert report["version"] == stored["version"]
    assert stored.keys() <= report.keys()
    assert stored["rates"].keys() <= report["rates"].keys()
    assert all(old.keys() <= new.keys() for old, new in zip(stored["best"], report["best"], strict=True))


def test_a_probe_is_taken_again():
    path, fresh = cache_path("probes", "released"), probe.Timing({1: 1.0}, {1: 0.5})
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FILES / "probe.json", path)
    assert remembered("released", lambda: fresh) == fresh


def test_a_peer_with_the_first_protocol_is_told_to_upgrade():
    with pytest.raises(SaguaroError, match=f"speaks protocol 1 and the speculator {protocol.VERSION}; upgrade"):
        protocol.read_hello((FILES / "hello.msgpack").read_bytes())
