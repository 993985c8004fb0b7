"""A draft with another tokenizer: the text that it reads, and the tokens that it proposes."""

import functools
import json
import zlib

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from saguaro import SamplingParams
from saguaro.drafters.translating import TranslatingDrafter
from saguaro.kv.hybrid import pool_of
from saguaro.ops.backend import Outputs
from saguaro.text.translation import Translation
from saguaro.text.vocabulary import read_vocabulary
from tests import tiny
from tests.rig import Rig, TableRunner

WORDS = ["the", " the", " there", " other", "fore", " 12", "3", ".", "\n", "\n\n", " ", "é", "漢字", "🌵", "<s>", " an"]
CORPUS = ["the other there therefore 123.\n\n an éé 漢字 another"] * 9
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map("".join)


def byte_level(size, controls):
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=controls, show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    return core


def sentencepiece():
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theor漢", "th", "the", "▁the", "er"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("e", "r")]
    core = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return core


class Side:
    """Its second token ends a reply."""

    def __init__(self, core, folder):
        folder.mkdir()
        core.save(str(folder / "tokenizer.json"))
        self.core, self.json, self.vocabulary = core, core.to_str(), read_vocabulary(folder, [1])
        core.encode_special_tokens = True

    def encode(self, text):
        return self.core.encode(text, add_special_tokens=False).ids

    def text_of(self, tokens):
        return b"".join(map(self.vocabulary.bytes_of, tokens))


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    cores = {
        "target": byte_level(272, ["<turn>", "<end>", "<tool>"]),
        "larger": byte_level(300, ["<s>", "</s>", "<turn>"]),
        "sentencepiece": sentencepiece(),
    }
    return {name: Side(core, folder / name) for name, core in cores.items()}


@pytest.fixture(scope="module", params=["larger", "sentencepiece"])
def pair(request, sides):
    target, draft = sides["target"], sides[request.param]
    return target, draft, Translation(target.vocabulary, draft.vocabulary, draft.json)


@given(texts, st.integers(1, 200))
def test_no_byte_is_lost_even_inside_a_character(pair, text, count):
    target, draft, translation = pair
    tokens = target.encode(text)[:count]
    encoded = translation.encode(tokens)
    assert draft.text_of(encoded) == target.text_of(tokens)
    assert not draft.vocabulary.control.intersection(encoded)


@given(texts)
def test_settling_a_token_at_a_time_gives_the_drafts_own_tokens(sides, text):
    target, draft = sides["target"], sides["larger"]
    translation = Translation(target.vocabulary, draft.vocabulary, draft.json)
    settled, open_tokens = [], []
    for token in target.encode(text):
        cut, more = translation.settle([*open_tokens, token])
        settled, open_tokens = settled + more, [*open_tokens, token][cut:]
        assert 0 < len(open_tokens) <= 24
    assert settled + translation.encode(open_tokens) == draft.encode(text)


def test_each_guess_becomes_the_targets_token_for_the_start_of_its_text(pair):
    target, draft, translation = pair
    size = draft.core.get_vocab_size()
    tokens = translation.target_tokens(size + 2).tolist()
    assert tokens[size:] == [-1, -1]
    in_target = {target.text_of([token]) for token in target.vocabulary.tokens}
    for own in draft.vocabulary.tokens.keys() - draft.vocabulary.control:
        ours, theirs = draft.text_of([own]), target.text_of([tokens[own]])
        assert ours.startswith(theirs)
        assert (ours == theirs) == (ours in in_target)


def test_control_tokens_go_by_name_or_by_ending_a_reply(sides):
    target, draft = sides["target"], sides["larger"]
    translation = Translation(target.vocabulary, draft.vocabulary, draft.json)
    assert translation.encode([0, 1, 2]) == [2, 1]
    assert translation.target_tokens(3).tolist() == [-1, 1, 0]
    assert translation.opening == []
    assert Translation(target.vocabulary, sides["sentencepiece"].vocabulary, sides["sentencepiece"].json).opening == [0]


def test_a_vocabulary_reads_as_the_tokenizer_has_it(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    core = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).backend_tokenizer
    vocabulary = read_vocabulary(tmp_path, [])
    assert vocabulary.tokens == {token: piece for piece, token in core.get_vocab().items()}
    assert vocabulary.control == {tiny.BOS, tiny.EOS}
    unigram = {"model": {"vocab": [["▁a", -1.0], ["b", -2]]}, "decoder": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(unigram))
    assert list(map(read_vocabulary(tmp_path, []).bytes_of, (0, 1))) == [b" a", b"b"]


class TextRunner(TableRunner):
    """A model of bytes, in any tokenizer. It reads its history back from its slots, and notes each one that it saw."""

    def __init__(self, side, pieces, pages):
        super().__init__(pool_of(pages, 4, 8, None), side.core.get_vocab_size())
        self.slots, self.side, self.pieces, self.histories = self.slots.astype(int), side, pieces, []
        self.by_text = {side.text_of([token]): token for token in sorted(side.vocabulary.tokens)}

    def compute(self, batch):
        self.slots[batch.rows[:, 2]] = batch.rows[:, 0]
        logits = np.full((len(batch.outputs), self.vocab), -np.inf, np.float32)
        for row, output in zip(logits, batch.outputs, strict=True):
            self.histories.append(self.slots[batch.visible_slots(output)].tolist())
            text = self.side.text_of(token for token in self.histories[-1] if token not in self.side.vocabulary.control)
            scores = np.random.default_rng(zlib.crc32(text)).normal(size=len(self.pieces))
            row[[self.by_text[piece] for piece in self.pieces]] = scores
        return Outputs(logits)


@pytest.mark.parametrize("options", [{"in_turns": True}, {"budget": 6}, {"nodes": 6}, {"rows": 5, "in_turns": True}])
def test_the_same_model_in_another_tokenizer_is_always_right(pair, options):
    """So the draft has read the very text at every node, and its noise is the target's."""
    target, draft, translation = pair
    pieces = [b"t", b"h", b"e", b"r", b" ", b"\xc3", b"\xa9", b"the"]
    drafter = functools.partial(TranslatingDrafter, translation=translation)
    runners = TextRunner(target, pieces, 200), lambda: TextRunner(draft, pieces, 200)
    rig = Rig(runners[0].vocab, drafter=drafter, runners=runners, **options)
    prompts = [target.encode("the other é"), [0, *target.encode("there " * 3)]]
    rig.generate(prompts, SamplingParams(temperature=1.0, seed=1, max_tokens=60))
    rounds = [one for round in rig.rounds for one in round.sequences if one.drafted]
    assert len(rounds) > 20
    if "nodes" in options:
        assert all(one.accepted for one in rounds)
    else:
        assert all(one.accepted == one.drafted for one in rounds)
    assert any(one.hit for one in rounds) != bool(options.get("in_turns"))
    # Some text that the target spelt with two tokens was one token for the draft.
    assert {draft.text_of(history[-1:]) for history in rig.draft.histories} - {*pieces, b" ", "é".encode()}
    rig.assert_all_free()
