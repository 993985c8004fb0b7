import fcntl
import json
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from saguaro import SamplingParams
from saguaro.engine.loop import Engine

SEEDED = ["--seed", "3", "--max-tokens", "12"]


def answer(llm, *turns):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return llm.chat(messages, SamplingParams(seed=3, max_tokens=12))[0].outputs[0].text


def test_generate_streams_the_answer_and_reports_apart(saguaro, target, draft, plain):
    code, out, err = saguaro("generate", target, "héllo", "--draft", draft, "--mode", "ssd", *SEEDED)
    assert (code, out) == (0, answer(plain, "héllo") + "\n")
    assert all(word in err for word in ("tokens/s", "tokens a round", "hit rate", "Loading"))


def test_generate_reads_standard_input(saguaro, target, plain):
    assert saguaro("generate", target, *SEEDED, stdin=b"\xef\xbb\xbfa\r\nb\r\n")[1] == answer(plain, "a\nb") + "\n"


def test_generate_a_file_as_json(saguaro, target, plain, tmp_path):
    (tmp_path / "p.txt").write_text("one\n\ntwo\n")
    _, out, _ = saguaro("generate", target, "--prompts", tmp_path / "p.txt", "--json", "--logprobs", 1, *SEEDED)
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["outputs"][0]["text"] for line in lines] == [answer(plain, "one"), answer(plain, "two")]
    assert lines[1]["seed"] == 3
    assert lines[1]["stats"]["tokens_per_second"] > 0


def test_raw_text_and_list_flags(saguaro, target):
    flags = ["--raw", "--logit-bias", "259=100", "--stop", "zz", "--stop", "hethe"]
    assert saguaro("generate", target, "x", *flags)[1] == "t\n"


def test_chat_keeps_and_clears_its_history(saguaro, target, plain):
    first = answer(plain, "a")
    _, out, _ = saguaro("chat", target, *SEEDED, stdin=b"a\n\nb\n" + b"x" * 2000 + b"\n/clear\na\n")
    assert out == f"{first}\n{answer(plain, 'a', first, 'b')}\n{first}\n"


def test_bench_gives_both_comparisons(saguaro, target, draft):
    flags = ["--draft", draft, "--max-tokens", 8, "--num-prompts", 2, "--threads", 1, "--draft-threads", 1]
    equal, paper = json.loads(saguaro("bench", target, *flags, "--json")[1])["tables"].values()
    assert [row["hardware"] for row in equal] == ["2 cores", "2 cores", "1 core + 1 core for the draft"]
    assert [row["hardware"] for row in paper] == ["1 core", "1 core", "1 core + 1 core for the draft"]
    assert all(row["same_text"] == 1 and len(row["speeds"]) == 2 for row in equal + paper)
    assert "against ar" in saguaro("bench", target, *flags, "--modes", "ar", "--variant", "mode=sd,lookahead=2")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["x" * 2000], "too long"),
        (["x", "--top-p", "7"], "top_p must be"),
        (["x", "--temprature", "1"], "--temperature"),
        (["x", "--logit-bias", "3"], "ID=BIAS"),
        (["--prompts", "/no/such/file"], "cannot read /no/such/file"),
    ],
)
def test_bad_input_gets_one_message(saguaro, target, arguments, message):
    code, out, err = saguaro("generate", target, *arguments)
    assert code != 0
    assert out == ""
    assert err.count("Error:") == 1
    assert message in err


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "saguaro", "--help"], capture_output=True, text=True
    )
    assert "generate" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("torch", "transformers", "numpy", "pydantic", "fastapi"))


def test_the_paper_preset_logs_rounds_that_plan_reads(saguaro, target, draft, tmp_path):
    log = tmp_path / "rounds.jsonl"
    flags = ["--preset", "paper", "--round-log", log, "--max-tokens", 30, "--num-prompts", 2, "--temperature", 1]
    assert saguaro("bench", target, "--draft", draft, *flags)[0] == 0
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert {(line["version"], line["engine"]["mode"]) for line in lines} == {(3, "ar"), (3, "sd"), (3, "ssd")}
    report = json.loads(saguaro("plan", "--run", log, "--batch", 1, "--json")[1])
    assert (report["rates"]["lookahead"], report["rates"]["budget"]) == (5, 18)
    assert [row["mode"] for row in report["best"]] == ["ar", "sd", "ssd"]
    assert all(row["predicted"] > 0 < row["measured"] for row in report["recorded"])

    log.write_text(json.dumps(lines[0] | {"version": 99}))
    assert "version 99" in saguaro("plan", "--run", log)[2]


def test_the_example_planner_runs_in_the_child_and_in_bench(saguaro, target, draft):
    variant = "mode=ssd,backup=draft,fan_out=examples.margin_planner:MarginPlanner"
    flags = ["--draft", draft, "--modes", "ar", "--variant", variant, "--num-prompts", 2, "--lookahead", 3, "--json"]
    flags += ["--draft-quantization", "none", "--cache-budget", 8]
    [[_, row]] = json.loads(saguaro("bench", target, *flags)[1])["tables"].values()
    assert row["same_text"] == 1
    assert row["hit_rate"] > 0.1


def test_ctrl_c_loses_no_result_and_a_second_run_goes_on(saguaro, target, tmp_path, monkeypatch):
    prompts, out, whole = tmp_path / "prompts.txt", tmp_path / "out.jsonl", tmp_path / "whole.jsonl"
    prompts.write_text("\n".join(f"question {number} é" for number in range(30)))
    command = [
        "generate",
        target,
        "--prompts",
        prompts,
        "--seed",
        1,
        "--stop",
        "e",
        "--max-tokens",
        40,
        "--max-num-seqs",
        4,
    ]
    step, ended = Engine.step, []

    def interrupted(engine):
        sequences = step(engine)
        ended.extend(one for one in sequences if one.finish_reason)
        if len(ended) >= 9:
            signal.raise_signal(signal.SIGINT)
        return sequences

    def results(path):
        return [(row["index"], row["outputs"]) for row in map(json.loads, path.read_bytes().splitlines())]

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupted)
        code, shown, _ = saguaro(*command, "--json")
        assert (code, len(shown.splitlines())) == (130, len(ended))
        ended.clear()
        assert saguaro(*command, "--output", out)[0] == 130
    assert len(results(out)) == len(ended) < 30
    kept = out.read_bytes()
    out.write_bytes(kept + kept[:50])  # as kill -9 might leave it
    assert f"has 30 of 30 results, {30 - len(ended)} of them new" in saguaro(*command, "--output", out)[2]
    assert set(kept.splitlines()) < set(out.read_bytes().splitlines())
    saguaro(*command, "--output", whole)
    assert results(out) == results(whole)
    assert [index for index, _ in results(out)] == list(range(30))

    for encoding, newline in (("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8-sig", "\n")):
        whole.write_text(out.read_text().rstrip("\n"), encoding, newline=newline)
        assert "has 30 of 30 results, 0 of them new" in saguaro(*command, "--output", whole)[2]
    before = (prompts.read_bytes(), out.read_bytes())
    assert "another prompt, model or sampling" in saguaro(*command, "--top-k", 2, "--output", out)[2]
    assert "are the same file" in saguaro(*command, "--output", prompts)[2]
    with open(out) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in saguaro(*command, "--output", out)[2]
    assert (prompts.read_bytes(), out.read_bytes()) == before


@pytest.mark.parametrize(
    ("command", "module", "mend"), [("serve", "uvicorn", "uvicorn"), ("speculator", "zmq", "pyzmq")]
)
def test_a_missing_extra_is_named_with_its_mend(saguaro, target, monkeypatch, command, module, mend):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, errors = saguaro(command, target)
    assert (code, errors.split(": ")[-1]) == (1, f"pip install {mend}\n")


def test_version(saguaro):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert saguaro("--version") == (0, f"saguaro {project['version']}\n", "")
