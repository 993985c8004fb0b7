"""GGUF files, written and dequantised by the gguf package."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.number_types import TYPES, name_of
from saguaro.text.gguf_tokenizer import describe
from saguaro.text.tokenizer import Tokenizer
from tests import tiny
from tests.gguf_writer import write
from tests.models.test_against_transformers import CASES, assert_matches
from tests.models.test_refusals import POINTER

PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
HELLO = [{"role": "user", "content": "the tin <s>é"}]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def test_other_types_go_by_their_names():
    assert all(name_of(kind) in (kind.name, f"number {kind.value}") for kind in Kind if kind not in TYPES)


@pytest.mark.parametrize("case", ["llama3 rope", "biases", "tied", "qwen2 yarn", "qwen3", "mistral"])
def test_float32_files_match_transformers(case, tmp_path):
    model = tiny.random_model(CASES[case][0], **CASES[case][1])
    assert_matches(model, write(model, tmp_path / "sha256-0123abc"))


def mixed(name):
    return {"attn_q": Kind.Q4_1, "attn_k": Kind.Q4_1, "attn_v": Kind.Q5_0, "ffn_up": Kind.BF16}.get(
        name.split(".")[-2], Kind.Q8_0
    )


def test_a_file_of_mixed_types_on_one_rank_and_on_four(tmp_path):
    model = tiny.random_model("qwen2", **WIDE, initializer_range=0.1)
    path = write(model, tmp_path / "mixed.gguf", mixed)
    for parameter, stored in zip(model.parameters(), gguf.GGUFReader(path).tensors, strict=True):
        parameter.copy_(torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)))
    expected = model(torch.arange(30)[None]).logits[0]
    for ranks in (1, 4):  # a quarter of the heads is half a block
        with LLM(path, tensor_parallel_size=ranks) as llm:
            # Activations are rounded to eight bits, which is all that differs.
            assert (
                tiny.all_logits(tiny.engine_of(llm).verifier.runner, range(30)) - expected
            ).norm() < 0.02 * expected.norm()
    with pytest.raises(SaguaroError, match="already quantised, and keeps its values"):
        LLM(path, quantization="int4")


def test_a_split_file_as_target_and_as_draft_beside_safetensors(oracle, target, plain, tmp_path):
    write(oracle, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    [expected] = plain.chat(HELLO, PARAMS)
    for pair in ((second, target, "sd"), (target, tmp_path, "ssd")):
        with LLM(*pair[:2], mode=pair[2], lookahead=3) as llm:
            [result] = llm.chat(HELLO, PARAMS)
            assert llm.generate("a", PARAMS)[0].prompt_token_ids[0] == tiny.BOS
        assert (result.prompt_token_ids, result.outputs) == (expected.prompt_token_ids, expected.outputs)
        assert result.stats.tokens_per_round > 2
    third.unlink()
    with pytest.raises(SaguaroError, match=r"00003-of-00003\.gguf is missing"):
        LLM(first)
    with pytest.raises(SaguaroError, match="one part of a split model"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


def test_a_sentencepiece_vocabulary():
    pieces = ["▁", "a", "b", "▁a", "ab", "▁ab", "bb"]
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    own = {"model": "llama", "tokens": tokens, "token_type": [2, 3, *[6] * 256, *[1] * 7], "bos_token_id": 1}
    own["scores"] = [0] * 258 + [-9, -9, -9, -3, -2, -4, -1]
    tokenizer = Tokenizer.load({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    ids = tokenizer.encode("ab abbé")
    assert [tokens[token] for token in ids] == ["<s>", "▁ab", "▁a", "bb", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab abbé"
    assert b"".join(map(tokenizer.token_bytes, ids[1:])).decode() == " ab abbé"


def words_of(rule, text):
    own = {"model": "gpt2", "pre": rule, "tokens": ["a"], "merges": []}
    core = describe({f"tokenizer.ggml.{key}": value for key, value in own.items()})["tokenizer_object"]
    return [text[start:end] for _, (start, end) in core.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("llama-bpe smaug-bpe lfm2", ["CamelCase", "'S", " ", "123", "4", " e", "\u0301x"]),
        ("qwen2 deepseek-r1-qwen", ["CamelCase", "'S", " ", "1", "2", "3", "4", " e", "\u0301x"]),
        ("qwen35", ["CamelCase", "'S", " ", "1", "2", "3", "4", " e\u0301x"]),
        ("gpt-4o llama4", ["Camel", "Case'S", " ", "123", "4", " e\u0301x"]),
        ("tekken pixtral", ["Camel", "Case", "'S", " ", "1", "2", "3", "4", " e\u0301x"]),
        ("smollm refact", ["CamelCase", "'", "S", " ", "1", "2", "3", "4", " e", "\u0301", "x"]),
    ],
)
def test_the_rules_for_splitting_and_their_aliases(rules, words):
    for rule in rules.split():
        assert words_of(rule, "".join(words)) == words


def edited(change):
    return lambda model, path: path.write_bytes(change(write(model, path).read_bytes()))


def retyped(data):
    at = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16
    return data[:at] + bytes([Kind.Q8_K]) + data[at + 1 :]


REFUSED = {
    "mixtures of experts": lambda model, path: write(model, path, metadata={"llama.expert_count": 8}),
    "architecture 'gemma' is not supported": edited(lambda data: data.replace(b"llama", b"gemma")),
    "type Q8_K, which is not supported; use a file such as Q4_K_M": edited(retyped),
    "lack the tensor blk.1.attn_k.weight": lambda model, path: write(
        model, path, edit=lambda tensors: {name: x for name, x in tensors.items() if name != "blk.1.attn_k.weight"}
    ),
    "header claims more than it holds": edited(lambda data: data[:-999]),
    "truncated or damaged": edited(lambda data: data[:8] + b"\xff" * 8 + data[16:]),
    "version 1 or big-endian": edited(lambda data: b"GGUF\1" + data[5:]),
    "pre-tokenizer 'new' is not supported": lambda model, path: write(
        model, path, metadata={"tokenizer.ggml.pre": "new"}
    ),
    "Git LFS pointer": lambda model, path: path.write_text(POINTER),
    "is no GGUF file": lambda model, path: path.write_text("<html>"),
    "no such folder or file": lambda model, path: None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(oracle, tmp_path, message):
    REFUSED[message](oracle, tmp_path / "m.gguf")
    with pytest.raises(SaguaroError, match=message):
        LLM(tmp_path / "m.gguf")
