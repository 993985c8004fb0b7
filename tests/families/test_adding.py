"""The family in docs/models.md works as it is printed, as one new file."""

import json
import re
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from saguaro.models import families
from saguaro.models.registry import all_families
from tests import tiny
from tests.families.cases import FULL, SLIDING
from tests.families.test_logits import assert_matches

GUIDE = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture
def cholla(tmp_path_factory, monkeypatch):
    section = GUIDE.read_text().partition("## Adding a family")[2]
    folder = tmp_path_factory.mktemp("families")
    (folder / "cholla.py").write_text(re.search(r"(?s)```python\n(.*?)```", section)[1])
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    all_families.cache_clear()
    yield
    all_families.cache_clear()
    sys.modules.pop(f"{families.__name__}.cholla", None)


def test_the_guides_family(cholla, tmp_path):
    # Qwen3 with a window in every other layer has the same arithmetic.
    model = tiny.random_model("qwen3", use_sliding_window=True, sliding_window=9, layer_types=[SLIDING, FULL])
    tiny.save(model, tmp_path)
    tensors = {name.replace("o_proj", "out_proj"): tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "cholla", "layer_types": None}))
    assert_matches(model, tmp_path)
