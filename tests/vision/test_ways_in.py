"""An image reaches the model by every protocol and command."""

import base64
import json

import anthropic
import ollama
import pytest

from saguaro.config import Settings
from saguaro.vision.tower import Tower
from tests.server.conftest import serving
from tests.vision.models import file_of, picture
from tests.vision.test_files import claiming

PNG = file_of(picture(0))
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"
SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
SEEN = f"<|vision_start|>{'<|image_pad|>' * 15}<|vision_end|>"


def asking(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Why?"}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def served(saved):
    with serving(Settings(saved("qwen3-vl"), mode="ar"), {"sampling": {"max_tokens": 2}}) as served:
        yield served


@pytest.fixture
def seen(served, monkeypatch):
    sequences, add = [], served.parts.engine.add
    monkeypatch.setattr(served.parts.engine, "add", lambda one: (sequences.append(one), add(one)))
    return sequences


def text_of(served, sequence):
    return served.parts.input_processor.tokenizer.decode(sequence.prompt)


def test_all_four_protocols_give_one_prompt(served, seen):
    served.client.chat.completions.create(model="tiny", messages=asking(URL))
    content = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Why?"}]
    served.client.responses.create(model="tiny", input=[{"role": "user", "content": content}])
    messages = [{"role": "user", "content": [SOURCE, {"type": "text", "text": "Why?"}]}]
    anthropic.Anthropic(base_url=served.url, api_key="none").messages.create(
        model="tiny", messages=messages, max_tokens=2
    )
    client = ollama.Client(served.url, trust_env=False)
    client.chat("tiny", [{"role": "user", "content": "Why?", "images": [PNG]}])
    client.generate("tiny", "Why?", images=[PNG])
    assert [text_of(served, one) for one in seen] == [f"<s>[user]{SEEN}Why?[assistant]"] * 5
    assert len({tuple(one.images.cache_keys) for one in seen}) == 1
    assert "vision" in client.show("tiny").capabilities


def test_other_requests_are_answered_while_the_tower_runs(served, monkeypatch):
    features, answers = Tower.features, []

    def after_another_request(tower, pixels):
        answers.append(served.client.completions.create(model="tiny", prompt="a", timeout=60))
        return features(tower, pixels)

    monkeypatch.setattr(Tower, "features", after_another_request)
    url = f"data:image/png;base64,{base64.b64encode(file_of(picture(99))).decode()}"
    served.client.chat.completions.create(model="tiny", messages=asking(url))
    assert [answer.usage.prompt_tokens > 0 for answer in answers] == [True]


def test_in_a_tools_result(served, seen):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [SOURCE]}
    turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
    served.http.post("/v1/messages", json={"messages": [{"role": a, "content": b} for a, b in turns], "max_tokens": 2})
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": URL}]}
    items = [{"role": "user", "content": "Look."}, {"type": "function_call", "call_id": "a", "name": "look"}, output]
    served.http.post("/v1/responses", json={"input": items})
    assert [text_of(served, one).endswith(f"[tool]{SEEN}[assistant]") for one in seen] == [True, True]


def test_the_server_takes_only_inline_images_and_a_bad_one_ends_no_session(served, seen, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for url, words in [
        (f"{served.url}/health", "inline data"),
        (str(tmp_path / "a.png"), "inline data"),
        ((tmp_path / "a.png").as_uri(), "inline data"),
        (URL[:900], "cut off"),
        (f"data:image/png;base64,{base64.b64encode(claiming(30000, 30000)).decode()}", "30000 by 30000"),
    ]:
        refusal = served.http.post("/v1/chat/completions", json={"messages": asking(url)})
        assert refusal.status_code == 400 and words in refusal.text
        later = [*asking(url), {"role": "assistant", "content": "No."}, {"role": "user", "content": "<|image_pad|>"}]
        assert served.http.post("/v1/chat/completions", json={"messages": later}).status_code == 200
        assert seen[-1].images is None and "left out" in text_of(served, seen[-1])
    assert "more than 256 images" in served.http.post("/v1/chat/completions", json={"messages": asking(URL) * 257}).text


def test_a_body_may_be_large_for_its_images_alone(served):
    padded = base64.b64encode(PNG + bytes(9 << 20)).decode()
    assert served.http.post("/v1/chat/completions", json={"messages": asking(f"data:;base64,{padded}")}).is_success
    assert served.http.post("/v1/completions", json={"prompt": "a " * (5 << 20)}).status_code == 413


def test_the_commands(saved, saguaro, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    flags = [saved("qwen3-vl"), "--mode", "ar", "--max-tokens", 8, "--temperature", 0]
    alone = json.loads(saguaro("generate", *flags, "Why?", "--image", tmp_path / "a.png", "--json")[1])
    assert SEEN in alone["prompt"]
    answer = alone["outputs"][0]["text"]

    typed = f"/image {tmp_path / 'a.png'}\nWhy?\n/save {tmp_path / 'chat.json'}\n"
    assert saguaro("chat", *flags, stdin=typed.encode())[1] == f"{answer}\n"
    assert saguaro("chat", *flags, stdin=f"/load {tmp_path / 'chat.json'}\n/retry\n".encode())[1] == f"{answer}\n"

    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": asking("a.png")}))
    files = ["--prompts", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    saguaro("generate", *flags, *files)
    assert json.loads((tmp_path / "out.jsonl").read_text())["outputs"][0]["text"] == answer
    assert "0 of them new" in saguaro("generate", *flags, *files)[2]
    (tmp_path / "a.png").write_bytes(file_of(picture(1)))
    assert "0 of them new" not in saguaro("generate", *flags, *files)[2]
