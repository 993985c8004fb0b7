"""The real hub client, against a stand-in hub on loopback."""

import hashlib
import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import _tree_cache, constants, hf_api, snapshot_download

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.sources import open_model
from saguaro.models.families.llama import LLAMA
from tests import tiny
from tests.gguf_writer import write
from tests.heads.oracles import Eagle3
from tests.models.test_gguf import retyped


class Handler(BaseHTTPRequestHandler):
    """Serves root/OWNER/NAME/REVISION. The owner "gated" needs a token for its files."""

    def do_GET(self):
        owner, name, verb, revision, *rest = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        commits = {
            hashlib.sha1(path.name.encode()).hexdigest(): path for path in (self.server.root / owner / name).glob("*")
        }
        commit = next((commit for commit, path in commits.items() if revision in (commit, path.name)), None)
        if commit is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"})
        files = {path.name: path.read_bytes() for path in commits[commit].iterdir()}
        tags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if verb != "resolve":
            info = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return self.reply(200, json.dumps(tree if verb == "tree" else info).encode(), {})
        if owner == "gated" and self.headers["Authorization"] != "Bearer sesame":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        self.server.fetched.add(rest[0])
        return self.reply(200, files[rest[0]], {"X-Repo-Commit": commit, "ETag": tags[rest[0]]})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched, url = tmp_path / "hub", set(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_comes_and_then_it_works_offline(hub, target, oracle, monkeypatch):
    folder = shutil.copytree(target, hub.root / "own/model/main")
    needed = {path.name for path in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (folder / name).write_text("raise SystemExit")
    tiny.save(tiny.random_model(num_hidden_layers=1), hub.root / "own/model/old", max_shard_size="40KB")
    LLM("own/model").close()
    assert hub.fetched == needed
    LLM("own/model", revision="old").close()
    with pytest.raises(SaguaroError, match="has no revision 'absent'"):
        LLM("own/model", revision="absent")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [len(open_model("own/model", revision).architecture.layers) for revision in (None, "old")] == [2, 1]
    LLM("own/model").close()
    with pytest.raises(SaguaroError, match="not on this machine in full"):
        LLM("own/other")


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_cache_that_another_program_filled_in_part(hub, target, has_listing, tmp_path, monkeypatch):
    folder = shutil.copytree(target, hub.root / "own/model/main")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    snapshot_download("own/model", allow_patterns=["config.json", "tokenizer.json", "*.safetensors"])
    if not has_listing:
        shutil.rmtree(tmp_path / "cache/models--own--model/trees")
        _tree_cache._IN_MEMORY_TREE_CACHE.clear()
    with monkeypatch.context() as patch, pytest.raises(SaguaroError, match=r"missing: .*generation_config\.json"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        open_model("own/model")
    checkpoint = open_model("own/model")
    assert checkpoint.eos_ids == {5, 6}
    assert (checkpoint.location / "chat_template.jinja").exists()


def test_files_that_a_repository_never_had_are_not_missed_offline(hub, target, monkeypatch):
    shutil.copytree(target, hub.root / "own/model/main", ignore=shutil.ignore_patterns("generation*", "*.jinja"))
    open_model("own/model").fetch(lambda: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("own/model").eos_ids == {tiny.EOS}


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "already quantised, as INT4_AWQ"),
        ("adapter_config.json", {"peft_type": "IA3"}, "only plain LoRA"),
    ],
)
def test_a_small_file_refuses_the_weights_before_they_come(hub, target, file, contents, message):
    (shutil.copytree(target, hub.root / "own/model/main") / file).write_text(json.dumps(contents))
    with pytest.raises(SaguaroError, match=message):
        LLM("own/model")
    assert "model.safetensors" not in hub.fetched


def test_gated_and_missing_repositories(hub, target):
    shutil.copytree(target, hub.root / "gated/model/main")
    with pytest.raises(SaguaroError, match="is gated: accept its terms"):
        LLM("gated/model")
    LLM("gated/model", hf_token="sesame").close()
    with pytest.raises(SaguaroError, match="neither a path nor on the hub"):
        LLM("own/absent")


def test_repo_and_quant(hub, oracle, monkeypatch):
    (folder := hub.root / "own/m-GGUF/main").mkdir(parents=True)
    write(oracle, folder / "m-f16.gguf", split_max_tensors=12)
    for name in ("m-BF16.gguf", "m.Q4_K_M.gguf", "mmproj-f16.gguf"):
        write(oracle, folder / name)
    assert open_model("own/m-GGUF:F16").location.name == "m-f16-00001-of-00002.gguf"
    assert hub.fetched == {"m-f16-00001-of-00002.gguf", "m-f16-00002-of-00002.gguf"}
    for name in ("own/m-GGUF", "own/m-GGUF:Q4_K"):
        with pytest.raises(SaguaroError, match=r"name one of .* m\.Q4_K_M\.gguf"):
            LLM(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    LLM("own/m-GGUF:f16", "own/m-GGUF:F16", mode="sd").close()


@pytest.mark.parametrize("repository", ["own/m-GGUF", "own/m"])
def test_the_only_gguf_file_by_any_name_and_then_offline(hub, oracle, repository, monkeypatch):
    (folder := hub.root / repository / "main").mkdir(parents=True)
    write(oracle, folder / "m-Q4_K_M.gguf")
    location = open_model(f"hf.co/{repository}:Q4_K_M").location
    assert open_model(f"https://huggingface.co/{repository}").location == location
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(repository).location == location


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (retyped, "type Q8_K, which is not supported"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: b"<html>", "is no GGUF file"),
    ],
)
def test_a_gguf_file_is_refused_before_it_is_downloaded(hub, oracle, damage, message, tmp_path):
    (folder := hub.root / "own/m-GGUF/main").mkdir(parents=True)
    (folder / "m.gguf").write_bytes(damage(write(oracle, folder / "m.gguf").read_bytes()))
    with pytest.raises(SaguaroError, match=message):
        LLM("own/m-GGUF")
    assert not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize("is_gguf", [False, True])
def test_an_interrupted_download_names_what_is_missing_and_resumes(hub, oracle, is_gguf, tmp_path, monkeypatch):
    (folder := hub.root / "own/m/main").mkdir(parents=True)
    write(oracle, folder / "m.gguf", split_max_tensors=12) if is_gguf else tiny.save(
        oracle, folder, max_shard_size="90KB"
    )
    LLM("own/m").close()
    [lost] = (tmp_path / "cache").rglob("*-00002-of-*")
    lost.resolve().unlink()
    lost.unlink()
    with monkeypatch.context() as patch, pytest.raises(SaguaroError, match=f"these files are missing: {lost.name}$"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        LLM("own/m")
    LLM("own/m").close()
    assert lost.exists()


@pytest.mark.parametrize(
    ("known", "said"),
    [
        (("own/small", 100), "The draft is own/small."),
        (("gated/small", 100), "The draft is ngram, since gated/small is gated"),
        (("own/other", 100), "The tokenizer of own/other differs"),
        (("own/small", 1e9), "The draft is ngram, since own/small is not small enough"),
        (("", 0), "The draft is ngram, since no small sibling"),
    ],
)
def test_the_automatic_draft(hub, oracle, target, known, said, monkeypatch, caplog):
    for name in ("own/small", "gated/small", "own/other"):
        tiny.save(oracle, hub.root / name / "main", tiny.byte_tokenizer(swap=(1, 2) if "other" in name else None))
    monkeypatch.setitem(LLAMA.siblings, tiny.VOCAB, known)
    with caplog.at_level(logging.INFO, "saguaro"), LLM(target, "auto", mode="sd", lookahead=3) as llm:
        [result] = llm.generate("a", SamplingParams(seed=1, max_tokens=30, ignore_eos=True))
    assert said in caplog.text
    assert (result.stats.tokens_per_round > 2) == ("ngram" not in said)


@pytest.mark.parametrize("place", ["jinja", "config", "list", "legacy"])
def test_chat_templates_wherever_they_are_kept_and_no_remote_code(target, tmp_path, place):
    folder, template = Path(shutil.copytree(target, tmp_path / "m")), "{{ mood }}:{{ messages[0].content }}"
    (folder / "chat_template.jinja").unlink()
    (folder / "own.py").write_text("raise SystemExit")
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {
        "auto_map": {"AutoTokenizer": [None, "own.Own"]}
    }
    if place == "jinja":
        (folder / "chat_template.jinja").write_text(template + "\n", "utf-8-sig", newline="\r\n")
    elif place == "legacy":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        config["chat_template"] = template if place == "config" else [{"name": "default", "template": template}]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with LLM(folder) as llm:
        [result] = llm.chat(
            [{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1), chat_template_kwargs={"mood": "dry"}
        )
    assert result.prompt == "dry:hi"


@pytest.mark.parametrize("form", ["original", "pickle"])
def test_a_head_from_the_hub(hub, tmp_path, form):
    made = Eagle3(tmp_path, form)
    shutil.copytree(made.draft, hub.root / "own/head/main")
    with LLM(made.model, "own/head", mode="ssd", lookahead=2, backup="draft") as llm:
        assert llm.generate("a", SamplingParams(seed=1, max_tokens=10, ignore_eos=True))[0].stats.drafted_tokens > 5
