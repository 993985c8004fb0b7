import json

import pytest

from benchmarks.gpu.shapes import describe
from tests.released.test_files import FILES


def speeds(saguaro, *flags):
    code, out, err = saguaro("plan", *flags, "--json")
    assert code == 0, err
    return {(row["mode"], row["batch"]): row["predicted"] for row in json.loads(out)["best"]}


@pytest.mark.parametrize(
    ("model", "draft", "papers"), [("Llama-3.1-70B", "Llama-3.2-1B", 54.7), ("Qwen3-32B", "Qwen3-0.6B", 88.8)]
)
def test_names_give_about_the_papers_plain_decoding(saguaro, tmp_path, model, draft, papers):
    pair = [describe(model, tmp_path, "bfloat16"), "--draft", describe(draft, tmp_path, "bfloat16")]
    found = speeds(saguaro, *pair, "--gpu", "H100", "--tensor-parallel-size", 4)
    assert found["ar", 1] == pytest.approx(papers, rel=0.25)
    assert found["ar", 1] < found["sd", 1] < found["ssd", 1]
    assert found == speeds(saguaro, *pair, "--gb-per-s", 3350, "--tflops", 989, "--tensor-parallel-size", 4)
    shown = saguaro("plan", *pair, "--gpu", "rtx-4090")[1]
    assert "are estimates" in shown
    assert "does not fit" in shown


def test_trees_can_be_left_out(saguaro):
    flags = ["--verify-ms", "1:18,101:21", "--draft-ms", 2.7, "--acceptance", 0.78, "--batch", 1]
    assert speeds(saguaro, *flags)["sd", 1] > 1.2 * speeds(saguaro, *flags, "--no-trees")["sd", 1]


@pytest.mark.parametrize("acceptance", [0, 1])
@pytest.mark.parametrize("hit_rate", [0, 1])
def test_extreme_rates(saguaro, acceptance, hit_rate):
    found = speeds(saguaro, "--run", FILES / "rounds.jsonl", "--acceptance", acceptance, "--hit-rate", hit_rate)
    assert all(0 < speed < 1e7 for speed in found.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["model"], "give --gpu as one of"),
        (["model", "--gpu", "tpu"], "the card 'tpu' is not known"),
        (["model", "--gpu", "h100"], "give the --draft"),
        (["model", "--gpu", "h100", "--tflops", "0"], "--tflops must be a positive number"),
        (["--gpu", "h100"], "needs the MODEL"),
        ([], "or a recorded --run"),
    ],
)
def test_what_is_missing_is_named(saguaro, flags, message):
    assert message in saguaro("plan", *flags)[2]


def instant(round):
    round.update(dict.fromkeys(("start_s", "asked_s", "proposed_s", "verified_s", "end_s"), 1.0))


def undrafted(round):
    for one in round["sequences"]:
        one.update(drafted=0, accepted=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (instant, "line 1: this round has an impossible time"),
        (undrafted, "anything was drafted"),
        (dict.clear, "line 1"),
    ],
)
def test_a_run_that_says_nothing(saguaro, tmp_path, change, message):
    lines = [json.loads(line) for line in (FILES / "rounds.jsonl").read_text().splitlines()]
    for line in lines:
        change(line["round"])
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    assert message in saguaro("plan", "--run", tmp_path / "log")[2]


def test_a_run_without_draft_steps(saguaro, tmp_path):
    lines = [json.loads(line) for line in (FILES / "rounds.jsonl").read_text().splitlines()]
    for line in lines:
        line["round"]["draft_steps"] = []
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    assert all(speed > 0 for speed in speeds(saguaro, "--run", tmp_path / "log").values())


def test_a_head_pays_in_ssd_only_if_it_is_slow_and_loses_little(saguaro):
    def gain(draft_ms, *more):
        found = speeds(saguaro, "--verify-ms", 18, "--draft-ms", draft_ms, "--acceptance", 0.75, "--batch", 1, *more)
        return found["ssd", 1] / found["sd", 1]

    head = ("--no-trees", "--drafter", "head", "--late-share")
    assert gain(1, "--no-trees") >= gain(1, *head, 1) > 1.1
    assert gain(1, *head, 0.6) < 0.9
    # A block costs one pass, however long it is, so there is less waiting to hide.
    assert gain(2, "--no-trees", "--drafter", "block", "--late-share", 1) < gain(2, "--no-trees")
    assert "is for a head" in saguaro("plan", "--run", FILES / "rounds.jsonl", "--late-share", 1)[2]
    assert "--drafter must be" in saguaro("plan", "--run", FILES / "rounds.jsonl", "--drafter", "eagle")[2]
