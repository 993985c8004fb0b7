"""Prefixes on disk outlive the engine, and never change a token."""

import os
import random
import shutil
import stat

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from tests import tiny
from tests.families.cases import model_of

TEXT = random.Random(0).choices(range(250), k=900)
PROMPT = TEXT[:700]
PARAMS = SamplingParams(seed=3, max_tokens=20, ignore_eos=True, logprobs=0)


def answer(model, folder, prompt=PROMPT, params=PARAMS, **options):
    with LLM(model, prompt_cache=folder, **{"mode": "ar"} | options) as llm:
        [result] = llm.generate(prompt, params)
    return result.num_cached_tokens, result.outputs[0]


def files_in(folder):
    return sorted((folder / "saguaro-prompts").iterdir())


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("smollm3", {"kv_cache_dtype": "int8"}),
        ("gemma3", {}),
        ("mistral", {}),
        ("gemma4 small", {}),
        ("qwen3.5", {"draft": "ngram", "mode": "sd"}),
        ("lfm2", {}),
        ("gemma3, capped", {"backend": "torch", "kv_cache_dtype": "int8"}),
        ("qwen3.5, odd", {"backend": "torch"}),
    ],
)
def test_a_restart_reads_only_the_end_and_gives_the_same_output(case, options, tmp_path):
    model, folder = tiny.save(model_of(case), tmp_path / "model"), tmp_path / "cache"
    is_exact = "backend" not in options
    prompt = PROMPT if is_exact else PROMPT[:290]
    cold, expected = answer(model, folder, prompt, **options)
    warm, found = answer(model, folder, prompt, **options)
    assert (cold, warm) == (0, (len(prompt) - 6) // 16 * 16)
    assert found.token_ids == expected.token_ids
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0 if is_exact else 0.02)
    if is_exact:
        # A next turn, after a shorter prompt has put a part of it in memory.
        longer = PROMPT + expected.token_ids + TEXT[700:]
        with LLM(model, prompt_cache=folder, **{"mode": "ar"} | options) as llm:
            llm.generate(PROMPT[:100], PARAMS)
            [result] = llm.generate(longer, PARAMS)
        assert result.num_cached_tokens >= warm
        assert result.outputs[0] == answer(model, None, longer, **options)[1]


def test_a_damaged_file_is_a_miss_and_is_written_again(target, tmp_path):
    _, expected = answer(target, tmp_path / "whole")
    reached = set()
    for index in range(len(files_in(tmp_path / "whole"))):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        path = files_in(folder)[index]
        data = path.read_bytes()
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes([flipped, data[: len(data) // 2], b"", files_in(folder)[0].read_bytes()][index % 4])
        cached, found = answer(target, folder)
        assert found == expected
        reached.add(cached)
        assert answer(target, folder)[0] == 688
    assert reached == {0, 256, 512, 688}


def test_nothing_is_shared_across_weights_precisions_kernels_or_salts(target, draft, tmp_path, monkeypatch):
    answer(target, tmp_path)
    assert answer(draft, tmp_path)[0] == 0
    assert answer(target, tmp_path, dtype="bfloat16")[0] == 0
    salted = SamplingParams(max_tokens=1, cache_salt="ours")
    assert [answer(target, tmp_path, params=salted)[0] for _ in range(2)] == [0, 688]
    assert answer(shutil.copytree(target, tmp_path / "copy"), tmp_path)[0] == 688
    monkeypatch.setenv("SAGUARO_CPU_ISA", "portable")
    assert answer(target, tmp_path)[0] == 0


def test_the_files_are_private_and_bounded_and_others_are_left(target, tmp_path):
    answer(target, tmp_path, params=SamplingParams(max_tokens=1, cache_prompt=False))
    assert files_in(tmp_path) == []
    notes = tmp_path / "saguaro-prompts" / "notes.txt"
    notes.write_text("mine")
    limit_bytes = 300_000
    with LLM(target, mode="ar", prompt_cache=tmp_path, prompt_cache_gb=limit_bytes / 1e9) as llm:
        for start in range(5):
            llm.generate(TEXT[start : start + 300], PARAMS)
    own = set(files_in(tmp_path)) - {notes}
    assert limit_bytes / 2 < sum(path.stat().st_size for path in own) <= limit_bytes
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in (*own, notes.parent)} == {0o600, 0o700}
    with LLM(target, mode="ar", prompt_cache=tmp_path) as llm:
        assert llm.generate(TEXT[4:304], PARAMS)[0].num_cached_tokens == 288
        llm.reset_prefix_cache()
        assert files_in(tmp_path) == [notes]
        assert llm.generate(TEXT[4:304], PARAMS)[0].num_cached_tokens == 0


def test_a_folder_that_cannot_be_made_is_refused(target, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SaguaroError, match="prompt_cache: cannot use"):
        LLM(target, prompt_cache=tmp_path / "file")
