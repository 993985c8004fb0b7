"""Tokenizers with a known mistake, and texts that are long."""

import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import Regex, pre_tokenizers

from saguaro.errors import PromptError, PromptTooLong
from saguaro.text import gguf_tokenizer
from saguaro.text.tokenizer import Tokenizer, encode_within, tokenizer_json
from tests import tiny


@pytest.mark.parametrize(
    ("fourth", "model_type", "words"),
    [
        ("[INST]", "mistral", ["'The", "1", "2"]),
        ("x", "mistral3", ["'The", "1", "2"]),
        ("x", "mistral", ["'T", "he", "12"]),
    ],
)
def test_tekkens_vocabulary_gets_tekkens_rule(fourth, model_type, words, tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2, fourth: 3}, []))
    wrong = pre_tokenizers.Split(Regex(gguf_tokenizer._LLAMA3), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([wrong, pre_tokenizers.ByteLevel(False, use_regex=False)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for text in (Tokenizer.load(tmp_path).as_json(), tokenizer_json(tmp_path)):
        splitter = tokenizers.Tokenizer.from_str(text).pre_tokenizer
        assert [word for word, _ in splitter.pre_tokenize_str("'The12")] == words


@pytest.mark.parametrize("special_tokens", [True, False])
def test_a_prompt_that_is_too_long_gets_its_true_count(special_tokens):
    core = tiny.byte_tokenizer().backend_tokenizer
    text = "".join(random.Random(0).choices(["the", "in", "er", "on", " ", "\n", "é", "</s>"], k=140_000))
    with pytest.raises(PromptTooLong) as raised:
        encode_within(core, text, special_tokens, max_tokens=1000)
    assert raised.value.tokens == len(core.encode(text, add_special_tokens=special_tokens))


class Counting:
    """A tokenizer that notes how much text it was given. A token is `width` characters."""

    def __init__(self, width):
        self.width, self.characters = width, 0

    def encode_batch_fast(self, texts, add_special_tokens=True):
        self.characters += len(texts[0])
        return [range(len(texts[0]) // self.width)]


@pytest.mark.parametrize("size", [8 << 20, 80 << 20])
def test_megabytes_of_padding_are_refused_early(size):
    core = Counting(width=64)
    with pytest.raises(PromptError, match="mostly padding"):
        encode_within(core, " " * size, True, max_tokens=1 << 20)
    assert core.characters < 2 << 20


def test_a_text_that_was_not_counted_to_its_end_has_no_count():
    core = Counting(width=4)
    with pytest.raises(PromptTooLong, match="more than 1000 tokens") as raised:
        encode_within(core, "a" * (8 << 20), True, max_tokens=1000)
    assert raised.value.tokens is None
    assert core.characters < 1 << 20
