"""Refusals, clients that misbehave, and the life of the process."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from saguaro import SamplingParams
from saguaro.codec import limits
from saguaro.config import Settings
from saguaro.server.service import Service
from tests import tiny
from tests.processes import SAGUARO, announced, is_gone, running, wait_for
from tests.server.conftest import Served, serving

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def schema(content):
    return {
        "messages": HELLO,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": content}},
    }


REFUSED = [
    (COMPLETE, {"prompt": ""}, 400, "prompt is empty"),
    (COMPLETE, {"prompt": []}, 400, "prompt is empty"),
    (COMPLETE, {}, 400, "prompt: Field required"),
    (COMPLETE, {"prompt": [tiny.VOCAB]}, 400, "token ids run from"),
    (COMPLETE, {"prompt": "a", "logit_bias": {tiny.VOCAB: 1}}, 400, "logit_bias names token"),
    (COMPLETE, {"prompt": "a", "stop_token_ids": [tiny.VOCAB]}, 400, "stop_token_ids names token"),
    (COMPLETE, {"prompt": "a", "temperature": math.nan}, 400, "temperature must be"),
    (COMPLETE, {"prompt": "a", "temperature": "hot"}, 400, "temperature: Input should be"),
    (COMPLETE, {"prompt": "\ud800"}, 400, "nicode"),
    (COMPLETE, {"prompt": "a", "max_tokens": 1024}, 400, "maximum context length is 1024"),
    (COMPLETE, {"prompt": "a" * 4_000_000}, 400, "too long"),
    (COMPLETE, {"prompt": "a" * limits.BODY_BYTES}, 413, "larger than 8 MiB"),
    (COMPLETE, {"prompt": "a", "n": 129}, 400, "n: Input should be less than or equal to 128"),
    (COMPLETE, {"prompt": ["a"] * 9, "n": 128}, 400, "more than 1024 sequences"),
    (COMPLETE, {"prompt": "a", "n": 17}, 400, "--max-queue"),
    (COMPLETE, {"prompt": "a", "stop": ["x"] * 65}, 400, "at most 64"),
    (COMPLETE, "[" * 100_000, 400, "nested more than 64"),
    (COMPLETE, '{"prompt": ', 400, "not valid JSON"),
    (CHAT, {"messages": []}, 400, "non-empty list"),
    (CHAT, {"messages": [{"role": "pilot", "content": "x"}]}, 400, "needs a role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "cannot see images"),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set chat_template"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "not in tools"),
    (CHAT, schema(None), 400, "under json_schema.schema"),
    (CHAT, {"messages": HELLO, "guided_json": {}, "grammar": "x"}, 400, "only one of guided_json and grammar"),
    (CHAT, {"messages": HELLO, "grammar": "root ::= ("}, 400, "cannot be used: Expected ')'"),
    (CHAT, {"messages": HELLO, "bad_words": ["x"]}, 400, "bad_words is not supported"),
    (CHAT, {"messages": HELLO, "mirostat": 2}, 400, "mirostat is not supported"),
    (CHAT, {"messages": HELLO, "reasoning_effort": "huge"}, 400, "reasoning_effort: Input should be"),
    (CHAT, {"messages": HELLO, "continue_final_message": True, "add_generation_prompt": True}, 400, "cannot both"),
    (CHAT, schema({"type": "cactus"}), 400, "cannot be used"),
    (CHAT, schema({"description": "x" * limits.SCHEMA_CHARACTERS}), 400, "schema is longer"),
    (CHAT, schema({"const": 1}) | {"min_tokens": 9}, 422, "all that the grammar allows here is banned"),
    ("/v1/images/generations", {}, 404, "Not Found"),
    ("/detokenize", {"tokens": [-1]}, 400, "token ids run from"),
]


def test_each_bad_request_names_its_cause_and_spares_its_neighbour(served, plain):
    with ThreadPoolExecutor(1) as thread:
        neighbour = thread.submit(served.http.post, COMPLETE, json=LONG)
        for path, body, status, cause in REFUSED:
            response = served.http.post(path, content=body if isinstance(body, str) else json.dumps(body))
            error = response.json()["error"]
            assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"}), cause
            assert cause in error["message"]
    [expected] = plain.generate("a", SamplingParams(max_tokens=1000, ignore_eos=True, seed=1))
    assert neighbour.result().json()["choices"][0]["text"] == expected.outputs[0].text
    served.wait_until_all_is_free()


def test_brackets_in_text_and_repeated_ids_are_harmless(served):
    body = {"prompt": '\\"' + "[" * 200, "request_id": "same", "top_p": 0, "stop": None}
    replies = [served.http.post(COMPLETE, json=body, headers={"X-Request-Id": "same"}).json() for _ in range(2)]
    assert replies[0]["id"] != replies[1]["id"]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_nan_logits_fail_that_request_alone(oracle, tmp_path, plain):
    poisoned = tiny.perturbed(oracle, 0)
    poisoned.model.embed_tokens.weight[9] = math.nan
    with (
        serving(Settings(tiny.save(poisoned, tmp_path), "ngram", mode="sd")) as served,
        ThreadPoolExecutor(1) as thread,
    ):
        good = LONG | {"max_tokens": 200, "logit_bias": {9: -100}}
        alone, beside = served.http.post(COMPLETE, json=good), thread.submit(served.http.post, COMPLETE, json=good)
        assert served.http.post(COMPLETE, json={"prompt": [1, 9]}).status_code == 422
        assert '"generation_failed"' in served.http.post(COMPLETE, json={"prompt": [9], "stream": True}).text
        assert beside.result().json()["choices"] == alone.json()["choices"]


@contextmanager
def raw_request(served, body):
    """A client that sends, and then reads nothing."""
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        link.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
        content = json.dumps(body)
        link.sendall(f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        yield link


@pytest.fixture
def slow(served):
    """A thousand tokens then take longer than any wait in these tests."""

    class Brake:
        def observe(self, round):
            time.sleep(0.1)

    served.parts.engine.observers.append(brake := Brake())
    yield
    served.parts.engine.observers.remove(brake)


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_free_everything_and_a_full_queue_says_so(served, slow, stream):
    with ExitStack() as running_ones:
        running_ones.enter_context(raw_request(served, LONG | {"stream": stream, "n": 8}))
        wait_for(
            lambda: served.metrics()["vllm:num_requests_running"] == 8 and served.metrics()["saguaro:draft_kv_pages"]
        )
        with raw_request(served, LONG | {"stream": stream, "n": 8}):
            wait_for(lambda: served.metrics()["vllm:num_requests_waiting"] == 8)
            assert served.http.post(COMPLETE, json=LONG).status_code == 429
        wait_for(lambda: served.metrics()["vllm:num_requests_waiting"] == 0, 10)
    served.wait_until_all_is_free()


def test_a_client_that_stops_reading_is_dropped(served, slow, monkeypatch):
    monkeypatch.setattr(limits, "STALL_S", 0.5)
    # The echoes alone are more than the system's buffers hold.
    with raw_request(
        served, LONG | {"prompt": [5] * 500, "max_tokens": 500, "stream": True, "echo": True, "logprobs": 20, "n": 8}
    ):
        [listener] = [
            one
            for one in psutil.Process().net_connections()
            if one.status == "LISTEN" and served.url.endswith(f":{one.laddr.port}")
        ]
        wait_for(lambda: served.metrics()["vllm:num_requests_running"])
        for one in psutil.Process().net_connections():
            if one.laddr == listener.laddr and one.raddr:
                with socket.fromfd(one.fd, socket.AF_INET, socket.SOCK_STREAM) as link:
                    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
        served.wait_until_all_is_free()


def test_metrics_count_what_the_reply_reports(served):
    before, reply = served.metrics(), served.http.post(COMPLETE, json=LONG | {"max_tokens": 60}).json()
    gained = {name: value - before.get(name, 0) for name, value in served.metrics().items()}
    figures = reply["metrics"]["speculative_decoding"]
    assert gained["vllm:generation_tokens_total"] == 60
    assert gained["vllm:time_to_first_token_seconds_count"] == gained["vllm:request_success_total"] == 1
    assert gained["vllm:spec_decode_num_draft_tokens_total"] == figures["num_draft_tokens"]
    assert gained["vllm:spec_decode_num_accepted_tokens_per_pos_total"] == figures["num_accepted_draft_tokens"] > 0
    assert gained["saguaro:speculation_cache_hits_total"] == figures["cache_hits"]


def test_the_defaults_are_the_checkpoints(oracle, plain, tmp_path):
    folder = tiny.save(oracle, tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 7}')
    with serving(Settings(folder)) as served:
        reply = served.client.chat.completions.create(model="tiny", messages=HELLO)
    assert (
        reply.choices[0].message.content
        == plain.chat(HELLO, SamplingParams(temperature=0, max_tokens=7))[0].outputs[0].text
    )


@contextmanager
def process(log, *arguments, **options):
    with running([*SAGUARO, "serve", *arguments, "--port", 0], log, **options) as server:
        yield server, Served(announced(server, log, r"Serving .* on (\S+)\n"))


def test_the_life_of_a_server(target, draft, plain, tmp_path):
    log, template = tmp_path / "log", tmp_path / "own.jinja"
    template.write_bytes("\ufeff<{{ messages[0].content }}>\r\n".encode())
    flags = [
        "--draft",
        draft,
        "--mode",
        "ssd",
        "--api-key",
        "sesame",
        "--served-model-name",
        "own",
        "--chat-template",
        template,
    ]
    [expected] = plain.generate("a", SamplingParams(max_tokens=1000, ignore_eos=True, seed=1))
    with process(log, target, *flags) as (server, served):
        http = served.http
        assert [http.get(path).status_code for path in ("/v1/models", "/tokenizer_info", "/health", "/")] == [
            401,
            401,
            200,
            200,
        ]
        assert (
            http.get("/v1/models", headers={"Authorization": "Bearer wrong"}).json()["error"]["code"]
            == "invalid_api_key"
        )
        http.headers["Authorization"] = "Bearer sesame"
        assert http.get("/v1/models").json()["data"][0]["id"] == "own"
        reply = http.post(CHAT, json={"messages": [{"role": "user", "content": "PRIVATE"}], "max_tokens": 1})
        assert reply.json()["usage"]["prompt_tokens"] == len("<PRIVATE>")

        def text_despite(blow):
            with http.stream("POST", COMPLETE, json=LONG | {"stream": True}) as response:
                lines = response.iter_lines()
                first = next(lines)
                blow()
                return "".join(
                    json.loads(line[6:])["choices"][0]["text"] for line in (first, *lines) if "choices" in line
                )

        def disable_speculator(blow):
            [child] = psutil.Process(server.pid).children()
            blow(child)
            wait_for(lambda: http.get("/health").json()["status"] == "degraded")

        for blow in (psutil.Process.kill, psutil.Process.suspend):
            assert text_despite(lambda blow=blow: disable_speculator(blow)) == expected.outputs[0].text
            wait_for(lambda: http.get("/health").json()["status"] == "ok")

        [child] = psutil.Process(server.pid).children()
        assert text_despite(server.terminate) == expected.outputs[0].text
        assert server.wait(30) == 0
        assert is_gone(child)
    assert "PRIVATE" not in log.read_text()


@pytest.mark.parametrize("when", ["loading", "ready"])
def test_a_killed_server_leaves_no_worker(target, tmp_path, when):
    log = tmp_path / "log"
    with running(
        [*SAGUARO, "serve", target, "--draft", target, "--mode", "ssd", "--lookahead", 3, "--port", 0], log
    ) as server:
        [child] = wait_for(
            lambda: [one for one in psutil.Process(server.pid).children() if not is_gone(one) and "-P" in one.cmdline()]
        )
        if when == "ready":
            announced(server, log, "(Serving)")
        os.kill(server.pid, signal.SIGKILL)
        wait_for(lambda: is_gone(child), 10)


def test_a_dead_engine_ends_the_process_with_an_error(target, tmp_path):
    (tmp_path / "faulty.py").write_text("from saguaro.extend import Drafter\nclass Faulty(Drafter): pass\n")
    with process(
        tmp_path / "log", target, "--draft", "faulty:Faulty", "--mode", "sd", "--lookahead", 2, cwd=tmp_path
    ) as (server, served):
        assert served.http.post(COMPLETE, json=LONG).json()["error"]["type"] == "server_error"
        assert server.wait(30) == 1


def test_a_port_in_use(served, target):
    done = subprocess.run(
        [*SAGUARO, "serve", target, "--port", served.url.rpartition(":")[2]], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("Error: cannot listen on 127.0.0.1")


@pytest.mark.parametrize("examples", ["12", pytest.param("300", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_schemathesis_finds_no_server_error(target, draft, tmp_path, monkeypatch, examples):
    monkeypatch.setattr(Service, "named", lambda self, name: self)  # or most requests would end there
    with serving(Settings(target, draft, mode="sd", lookahead=2, max_model_len=48)) as served:
        options = ["--checks", "not_a_server_error", "--max-examples", examples, "--seed", "1"]
        options += [
            "--request-timeout",
            "60",
            "--phases",
            "examples,fuzzing" if examples == "12" else "coverage,fuzzing",
        ]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:]
        assert served.metrics()["vllm:request_success_total"] > 0
