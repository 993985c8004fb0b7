import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from saguaro.text.stops import StopStrings
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.transcript import Transcript
from tests import tiny

BYTES = Tokenizer(tiny.byte_tokenizer())


def stream(transcript, tokens):
    """What a reader would have been shown after each token, and at the end."""
    shown = []
    for token in tokens:
        stop = transcript.push(token)
        shown.append(transcript.text[: transcript.settled])
        if stop:
            break
    transcript.close()
    assert all(transcript.text.startswith(text) for text in shown)
    return shown


def test_characters_split_over_tokens_wait_until_whole():
    tokens = BYTES.encode("🌵🙂 안녕하세요", special_tokens=False)
    for end in range(len(tokens) + 1):
        transcript = Transcript(BYTES.decode, [1])
        assert not any("\ufffd" in text for text in stream(transcript, tokens[:end]))
        assert transcript.text == BYTES.decode(tokens[:end])


@given(st.lists(st.integers(0, tiny.VOCAB + 5), max_size=60), st.booleans())
def test_any_tokens_give_one_whole_decode(tokens, skip):
    transcript = Transcript(lambda ids: BYTES.decode(ids, skip), [tiny.BOS])
    stream(transcript, tokens)
    assert transcript.text == BYTES.decode(tokens, skip)


@given(st.text("abé", max_size=30), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_complete(text, stops):
    transcript = Transcript(BYTES.decode, [1], [StopStrings(stops)])
    stream(transcript, BYTES.encode(text, special_tokens=False))
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert transcript.text == text[: min(matches, default=(0, len(text)))[1]]


def test_a_decoder_that_strips_the_first_space_loses_none():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "▁": 2, "<x>": 3}, "<x>"))
    core.decoder = tokenizers.decoders.Metaspace()
    core.add_special_tokens(["<x>"])
    transcript = Transcript(core.decode, [0])
    stream(transcript, [1, 3, 3, 0, 2, 1])
    assert transcript.text == " b a  b"


@given(st.lists(st.integers(0, 5), max_size=12), st.lists(st.integers(0, 5), max_size=4))
def test_prompt_and_completion_are_the_decoding_of_both(prompt, completion):
    """As SentencePiece decodes. The prompt may end in special tokens, or in characters that were spelt in bytes."""
    pieces = ["▁a", "b", "<x>", "<0xE5>", "<0x9B>", "<0xBD>"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(pieces, range(6), strict=True)), "<x>"))
    steps = tokenizers.decoders
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)])
    core.add_special_tokens(["<x>"])
    prompt, completion = ([t for n in part for t in ([n] if n < 3 else [3, 4, 5])] for part in (prompt, completion))
    transcript = Transcript(core.decode, prompt)
    for token in completion:
        transcript.push(token)
    transcript.close()
    assert core.decode(prompt) + transcript.text == core.decode(prompt + completion)


@pytest.mark.parametrize("run", [b"", b"\xff", b"\xe2", b"\x82", b"\xe2\x82"])
def test_a_long_run_without_whole_characters_is_not_decoded_again_and_again(run):
    pieces, longest = [b"a", run, b"\xe2", b"\x82\xac"], 0

    def decode(tokens):
        nonlocal longest
        longest = max(longest, len(tokens))
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    for length in range(200, 260):
        transcript, tokens = Transcript(decode, [0]), [0, 2, *[1] * length, 3, 2, 3, 0, *[1] * length]
        longest = 0
        for token in tokens:
            transcript.push(token)
        transcript.close()
        assert longest < 100
        assert transcript.text == decode(tokens)
