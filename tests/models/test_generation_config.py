"""What a generation config forbids is never generated, and what cannot be obeyed is refused."""

import json
import shutil

import pytest
import torch

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.sources import open_model
from tests import tiny
from tests.gguf_writer import write

PROMPT = [tiny.BOS, 5, 6]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def with_config(target, tmp_path, **config):
    folder = shutil.copytree(target, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps(config | {"eos_token_id": tiny.EOS}))
    return folder


def greedy(model, **config):
    return model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=12, **config)[0, 3:].tolist()


@pytest.mark.parametrize("key", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "gguf"])
def test_the_text_of_transformers(key, oracle, target, tmp_path):
    free = greedy(oracle)
    ids = [free[0], free[3]]
    config = {"suppress_tokens" if key == "gguf" else key: [[one] for one in ids] if "words" in key else ids}
    if key == "gguf":
        path = write(oracle, tmp_path / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": [*ids, 9999]})
    else:
        path = with_config(target, tmp_path, **config)
    with LLM(path, target, mode="sd", lookahead=3) as llm:
        assert tiny.ids(llm.generate([PROMPT], GREEDY)) == [greedy(oracle, **config)] != [free]


@pytest.mark.parametrize(
    "config",
    [{"bad_words_ids": [[1, 2]]}, {"no_repeat_ngram_size": 3}, {"sequence_bias": [[[1], 2.0]]}, {"suppress_tokens": 4}],
)
def test_what_is_not_built_is_refused_in_a_target(config, target, tmp_path):
    with pytest.raises(SaguaroError, match=f"its generation config .*{next(iter(config))}"):
        LLM(with_config(target, tmp_path, **config))


def test_settings_that_are_off_or_a_drafts_are_no_obstacle(target, tmp_path):
    off = with_config(target, tmp_path / "a", typical_p=1.0, no_repeat_ngram_size=0, bad_words_ids=None)
    LLM(off, with_config(target, tmp_path / "b", no_repeat_ngram_size=3), mode="sd", lookahead=2).close()


def test_further_defaults(oracle, target, tmp_path):
    path = write(oracle, tmp_path / "m.gguf", metadata={"general.sampling.penalty_repeat": 1.25})
    assert open_model(str(path)).sampling_defaults.repetition_penalty == 1.25
    assert list(open_model(str(with_config(target, tmp_path, stop_strings=["a"]))).sampling_defaults.stop) == ["a"]
