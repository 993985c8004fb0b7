"""Where a chat's reply starts and ends, with a model that recites."""

import json

import pytest
import tokenizers
import transformers

from saguaro import LLM, SamplingParams
from tests import tiny
from tests.chat import templates

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
SPECIAL = ["<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]


def reciting(wrapped, folder):
    model = tiny.random_model(vocab_size=len(wrapped))
    model.save_pretrained(folder)
    wrapped.save_pretrained(folder)
    return LLM(folder)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """A fine-tune that calls its marks special, and whose files do not name the token that ends its turns."""
    wrapped = tiny.byte_tokenizer()
    wrapped.add_tokens(SPECIAL, special_tokens=True)
    wrapped.add_tokens(["<|im_end|>"])
    wrapped.chat_template = templates.HERMES.replace("</s>", "<|im_end|>")
    with reciting(wrapped, tmp_path_factory.mktemp("tuned")) as llm:
        yield llm


def reply(llm, monkeypatch, text, tools=None, **params):
    """The output, which a stream must agree with."""
    tiny.recite(llm._parts, text, monkeypatch)
    [output] = llm.chat(HELLO, SamplingParams(**params), tools=tools)[0].outputs
    assert "".join(llm.stream(HELLO, SamplingParams(**params), tools=tools)) == output.text
    return output


def test_a_chat_ends_with_the_turn_and_a_completion_does_not(llm, monkeypatch):
    output = reply(llm, monkeypatch, "Hi<|im_end|>more")
    assert (output.text, output.finish_reason) == ("Hi", "stop")
    assert llm.generate("a")[0].outputs[0].text == "Hi<|im_end|>more"


def test_marks_are_read_though_the_tokenizer_calls_them_special(llm, monkeypatch):
    text = '<think>\nHm.\n</think>\n\n<|im_start|>Sure.\n<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    message = reply(llm, monkeypatch, text, TOOLS).message
    assert (message["reasoning"], message["content"]) == ("Hm.", "Sure.")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "tide", "arguments": "{}"}]
    second = llm.chat([*HELLO, message, {"role": "tool", "content": "noon"}], tools=TOOLS)[0].prompt
    assert text.replace("<|im_start|>", "") in second


@pytest.mark.parametrize(
    ("text", "stop", "kept", "stop_reason"),
    [
        ("<think>\na\n\nb\n</think>\n\nc\n\nd", "\n\n", "<think>\na\n\nb\n</think>\n\nc", "\n\n"),
        (
            'a\n<tool_call>\n{"name": "tide"}\n</tool_call>',
            "\n",
            'a\n<tool_call>\n{"name": "tide"}\n</tool_call>',
            None,
        ),
        ("a\n", "\n", "a", "\n"),
        ("a<|im_start|>b", "<|im_start|>", "a", "<|im_start|>"),
        ("a<|im_start|>user b", "<|im_start|>user", "a", "<|im_start|>user"),
        ("<think>a</think>b", "</think>", "<think>a", "</think>"),
    ],
)
def test_stops_apply_to_the_answer_unless_they_spell_a_mark(llm, monkeypatch, text, stop, kept, stop_reason):
    output = reply(llm, monkeypatch, text, TOOLS, stop=stop)
    assert (output.text, output.stop_reason) == (kept, stop_reason)


def test_a_special_token_stops_a_completion_too(llm, monkeypatch):
    tiny.recite(llm._parts, "a<think>b<|im_start|>c", monkeypatch)
    assert llm.generate("x", SamplingParams(stop="<|im_start|>"))[0].outputs[0].text == "ab"


def test_under_an_open_think_the_json_is_the_content(llm, monkeypatch):
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", templates.QWEN_XML)
    closing = llm.get_tokenizer().convert_tokens_to_ids("</think>")
    params = SamplingParams(seed=1, n=4, logit_bias={closing: 3}, structured_outputs={"json": {"const": [7]}})
    messages = [output.message for output in llm.chat(HELLO, params)[0].outputs]
    assert all(json.loads(message["content"]) == [7] for message in messages)
    assert any(message.get("reasoning") for message in messages)


def test_a_sentencepiece_reply_has_no_leading_space(tmp_path, monkeypatch):
    pieces = [f"<{number}>" for number in range(tiny.BOS)] + ["<s>", "</s>", "▁Hi", "▁there"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "<0>"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template="Hi")
    with reciting(wrapped, tmp_path) as llm:
        assert reply(llm, monkeypatch, "Hi there").text == "Hi there"
        assert llm.generate("Hi")[0].outputs[0].text == " Hi there"
