import json

import httpx
import pytest

from saguaro import SaguaroError, SamplingParams
from saguaro.bench.contestants import Peer
from saguaro.chat.template import Chat


def strict_server(request):
    """Refuses fields that OpenAI lacks, and sends several tokens in a chunk."""
    if request.url.path == "/v1/models":
        return httpx.Response(200, json={"data": [{"id": "m"}]})
    if "ignore_eos" in json.loads(request.content):
        return httpx.Response(400)
    chunks = [
        {"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"content": "a"}, {"content": "bcd"})
    ]
    events = [*map(json.dumps, chunks), '{"choices": [], "usage": {"completion_tokens": 4}}', "[DONE]"]
    return httpx.Response(200, text="".join(f"data: {event}\n\n" for event in events))


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://127.0.0.1:1/v1/"])
def test_a_peer_is_counted_by_its_usage(url):
    peer = Peer("peer", url, httpx.Client(transport=httpx.MockTransport(strict_server)))
    run = peer.run([Chat([{"role": "user", "content": "x"}])], SamplingParams(max_tokens=4))
    assert (run.texts, run.stats[0].decoded_tokens) == (["abcd"], 3)


def test_a_peer_that_is_no_openai_server():
    with pytest.raises(SaguaroError, match="does not list its models"):
        Peer("peer", "127.0.0.1:1", httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(404))))
