"""A body means the same to the server as in a batch file."""

import json
import subprocess
import sys

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
GREEDY = {"temperature": 0, "seed": 1}
ANSWERED = [
    (CHAT, {"messages": HELLO, "guided_json": {"enum": [17]}}),
    (CHAT, {"messages": HELLO, "n_predict": 3, "repeat_penalty": 1.5, "n": 2, "return_token_ids": True}),
    (CHAT, {"messages": HELLO, "max_tokens": 2, "add_generation_prompt": False, "mirostat": 0, "bad_words": []}),
    (COMPLETE, {"prompt": ["a", "bc"], "echo": True}),
    (COMPLETE, {"prompt": [5, 6], "guided_choice": ["yes"]}),
]
REFUSED = [
    (CHAT, {"messages": HELLO, "use_beam_search": True}),
    (CHAT, {"messages": HELLO, "documents": [{"text": "a"}]}),  # the tiny model's template has no place for them
    (CHAT, {"messages": HELLO, "max_tokens": "many"}),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}),
    (COMPLETE, {"prompt": "a", "best_of": 3}),
]


def write_batch(path, requests):
    lines = [{"custom_id": index, "url": url, "body": body | GREEDY} for index, (url, body) in enumerate(requests)]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_batch_gives_the_servers_answers_and_refusals(served, saguaro, target, tmp_path):
    batch = write_batch(tmp_path / "batch.jsonl", ANSWERED + REFUSED)
    _, shown, errors = saguaro("generate", target, "--prompts", batch)
    results = list(map(json.loads, shown.splitlines()))
    assert "not read" not in errors
    for (url, body), result in zip(ANSWERED, results[: len(ANSWERED)], strict=True):
        assert result["response"]["body"]["choices"] == served.http.post(url, json=body | GREEDY).json()["choices"]
    for (url, body), result in zip(REFUSED, results[len(ANSWERED) :], strict=True):
        assert result["error"]["message"].endswith(served.http.post(url, json=body).json()["error"]["message"])


def test_a_batch_needs_none_of_the_servers_packages():
    hidden = "import sys; sys.modules |= dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client'])"
    subprocess.run(
        [sys.executable, "-c", f"{hidden}; import saguaro.cli.main, saguaro.cli.batch.preparation"], check=True
    )
