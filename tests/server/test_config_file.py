import math

import pytest

from saguaro import SaguaroError
from saguaro.server import durations
from saguaro.server.hosting.config_file import read_config
from saguaro.server.settings import ListedModel

FLAGS = ListedModel("", {"threads": 1, "mode": "ar"}, sampling={"top_k": 5}, system="Usual.", keep_alive_s=7)
TEXT = """
[models.chat]
model = "weights"
aliases = ["gpt-4o"]
max-model-len = 99
threads = 2
temperature = 0.5
system = "Sé breve."
keep_alive = "1m30s"

[models."some/repo-1.5"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_goes_before_the_flags(encoding, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "models.toml").write_text(TEXT, encoding, newline="\r\n")
    chat, other = read_config(tmp_path / "models.toml", FLAGS)
    settings = {"model": str(tmp_path / "weights"), "threads": 2, "mode": "ar", "max_model_len": 99}
    assert chat == ListedModel("chat", settings, ["gpt-4o"], {"top_k": 5, "temperature": 0.5}, "Sé breve.", 90)
    assert (other.root, other.system, other.keep_alive_s) == ("some/repo-1.5", "Usual.", 7)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models.a]\ntemprature = 1", "models.a: unknown key 'temprature'; the nearest valid key is 'temperature'"),
        ("[model.a]", "unknown key 'model'; the nearest valid key is 'models'"),
        ("[models.qwen2.5]", r'needs quotes, as in \[models."qwen2.5"\]'),
        ("[models.a]\ntemperature = 9", "models.a: temperature must be"),
        ("[models.a]\nkeep_alive = 'soon'", "models.a: keep_alive must be"),
        ("[models.a]\naliases = [1]", "aliases must be"),
        ("[[models]]\nmodel = 'a'", "a table of its own"),
        ("version = 2\n[models.a]", "reads version 1"),
        ("[models.a]\nmodel = a", "not valid TOML.*line 2"),
        ("", "a table of its own"),
    ],
)
def test_a_bad_file_is_named_with_its_key(text, words, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SaguaroError, match=f"bad.toml: .*{words}"):
        read_config(tmp_path / "bad.toml", FLAGS)


def test_durations():
    given = [0, "0s", 2.5, "300", "1h30m", "500ms", -1, "-5m"]
    assert list(map(durations.seconds, given)) == [0, 0, 2.5, 300, 5400, 0.5, math.inf, math.inf]


def test_flags_that_contradict_each_other(saguaro):
    assert "given twice" in saguaro("serve", "a", "a:latest")[2]
    assert "is for one model" in saguaro("serve", "a", "b", "--served-model-name", "c")[2]
    assert "give a MODEL" in saguaro("serve")[2]
