"""Heads that do not suit their target, and files that are not what they should be."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from saguaro import LLM, SaguaroError
from saguaro.checkpoints.gguf.names import pick
from saguaro.checkpoints.heads.opening import has_mtp_head
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.launch.fitting import Machine, fits_of
from saguaro.launch.resolve import resolve
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import devices
from tests import gguf_writer, tiny
from tests.families import cases


def changed(oracle, folder, tensors=None, **config):
    folder = Path(shutil.copytree(oracle.draft, folder / "head"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("kind", "target", "said"),
    [
        ("eagle3", {"hidden_size": 64}, "another target: its target's width is 48, and this target's is 64"),
        ("eagle3", {"vocab_size": 300}, "its vocabulary's size is 264, and this target's is 300"),
        ("eagle3, two layers", {"num_hidden_layers": 4}, "reads the input of layer 6, and this target has 4 layers"),
        ("dflash", {"num_hidden_layers": 7}, "its target's depth is 8, and this target's is 7"),
        ("dflash", {"hidden_size": 64}, "its width is 48, and this target's is 64"),
        ("assistant", {}, "its target's architecture is gemma4, and this target's is llama"),
        ("mtp", {}, "'llama' have no MTP head"),
    ],
)
def test_a_head_for_another_target(oracle_of, tmp_path, kind, target, said):
    model = tiny.save(tiny.random_model(**{"num_hidden_layers": 8} | target), tmp_path)
    with pytest.raises(SaguaroError, match=said):
        LLM(model, oracle_of(kind).draft)


def test_an_assistant_and_a_gguf_head_for_another_of_the_family(oracle_of, tmp_path):
    with pytest.raises(SaguaroError, match="number of KV heads in full_attention is 2, and this target's is 1"):
        LLM(oracle_of("assistant, clustered").model, oracle_of("assistant").draft)
    head = Path(oracle_of("mtp, in its own gguf").model).with_name("mtp-m.gguf")
    with pytest.raises(SaguaroError, match="its target's depth is 4, and this target's is 2"):
        LLM(tiny.save(cases.model_of("qwen3.5, odd"), tmp_path), head)


def test_a_model_that_has_lost_its_mtp_head(tmp_path):
    model = cases.model_of("qwen3.5")
    for path in (tiny.save(model, tmp_path / "folder"), gguf_writer.write(model, tmp_path / "m.gguf")):
        with pytest.raises(SaguaroError, match="was saved without its MTP head"):
            LLM(path, "mtp")
        with LLM(path, "auto", mode="sd", lookahead=1) as llm:
            assert llm._parts.settings.draft == "ngram"


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("eagle3", {"tensors": lambda own: own | {"mask_hidden": torch.ones(3)}}, "holds the tensor mask_hidden"),
        ("eagle3", {"tensors": lambda own: {k: v for k, v in own.items() if k != "d2t"}}, "lack the tensor d2t"),
        ("eagle3", {"tensors": lambda own: own | {"d2t": own["d2t"] + 9}}, "its d2t leaves this one's 264 tokens"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight has shape \(48, 144\)"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": "1,2,3"}, "must be a list of numbers"),
        ("eagle3", {"speculators_model_type": "dspark"}, "eagle3 and dflash are supported, not 'dspark'"),
        ("dflash", {"dflash_config": {}}, "whole number for mask_token_id"),
        ("dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": 3}}, "bad setting"),
        ("assistant", {"text_config": None}, "whole number|bad setting|another target"),
    ],
)
def test_a_damaged_head(oracle_of, tmp_path, kind, changes, said):
    with pytest.raises(SaguaroError, match=said):
        LLM(oracle_of(kind).model, changed(oracle_of(kind), tmp_path, **changes))


def test_a_sharded_model_is_not_read_to_find_its_head(oracle_of, tmp_path):
    folder = Path(shutil.copytree(oracle_of("mtp").model, tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    for names, has_head in ((["mtp.fc.weight"], True), (["lm_head.weight"], False)):
        index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert has_mtp_head(open_model(str(folder))) == has_head


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(oracle_of, tmp_path):
    folder = changed(oracle_of("eagle3, pickled"), tmp_path)
    torch.save({"fc.weight": Trap(tmp_path / "sprung")}, folder / "pytorch_model.bin")
    with pytest.raises(SaguaroError, match="holds more than tensors"):
        LLM(oracle_of("eagle3").model, folder)
    assert not (tmp_path / "sprung").exists()


def test_places_where_a_head_cannot_run(oracle_of, saguaro):
    eagle, assistant = oracle_of("eagle3"), oracle_of("assistant")
    with pytest.raises(SaguaroError, match="cannot run alone; give it as the draft"):
        LLM(eagle.draft)
    with pytest.raises(SaguaroError, match="reads the target's cache, so it cannot draft ahead"):
        LLM(assistant.model, assistant.draft, mode="ssd")
    with pytest.raises(SaguaroError, match="the two need one device"):
        LLM(assistant.model, assistant.draft, tensor_parallel_size=2)
    listen = ("--listen", "127.0.0.1:0")
    assert "with --target" in saguaro("speculator", eagle.draft, *listen)[2]
    assert "on another host" in saguaro("speculator", assistant.draft, "--target", assistant.model, *listen)[2]


def test_an_mtp_file_is_not_taken_for_a_model():
    names = ["m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"]
    assert pick(names, "Q8_0") == pick(names, None) == names[:1]
    assert pick(names, "mtp-m-Q8_0") == pick(names, "mtp-Q8_0") == names[1:]


def fits_on_two_gpus(oracle, **options):
    settings = Settings(oracle.model, oracle.draft, **options)
    machine = Machine(Hardware.detect(), devices(settings, 2), lambda device: 1e6 if device == "cpu" else 1e10)
    with resolve(settings, {}) as resolved:
        return fits_of(resolved, machine)


@pytest.mark.parametrize(("backend", "lie_on_host"), [("torch", True), ("auto", False)])
def test_the_kept_states_count_against_the_memory_that_they_lie_in(oracle_of, backend, lie_on_host):
    capacity = fits_on_two_gpus(oracle_of("eagle3"), backend=backend)["cuda:0", "cuda:0"].capacity
    assert (0 < capacity.kv_tokens * 3 * 48 * 2 <= 1e6) == lie_on_host


def test_a_head_that_reads_the_targets_cache_stays_on_its_device(oracle_of):
    assert list(fits_on_two_gpus(oracle_of("assistant"))) == [("cuda:0", "cuda:0")]


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}, (1, 3, 6)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}, (1, 3, 4)),
        ({"eagle_config": {"use_aux_hidden_state": True}, "max_window_layers": 36}, (2, 4, 5)),
    ],
)
def test_specforge_counts_layers_by_their_outputs(oracle_of, tmp_path, changes, layers, caplog):
    oracle = oracle_of("eagle3")
    head = open_model(str(changed(oracle, tmp_path, **changes)), target=lambda: open_model(oracle.model))
    assert head.architecture.aux_layers.layers == layers
    assert not caplog.messages


def test_dflash_in_the_speculators_format_is_the_same_head(oracle_of, tmp_path):
    """check-speculators compares its logits with that package's."""
    oracle = oracle_of("dflash")
    layer = json.loads(Path(oracle.draft, "config.json").read_text())
    own = {"speculators_model_type": "dflash", "transformer_layer_config": layer, "mask_token_id": 200}
    own |= {"aux_hidden_state_layer_ids": [2, 6], "draft_vocab_size": tiny.VOCAB}

    def opened(folder):
        return open_model(str(folder), target=lambda: open_model(oracle.model)).architecture

    assert opened(changed(oracle, tmp_path / "whole", **own)) == opened(oracle.draft)
    with pytest.raises(SaguaroError, match="only if its draft_vocab_size is the target's 264"):
        opened(changed(oracle, tmp_path / "reduced", **own | {"draft_vocab_size": 100}))
