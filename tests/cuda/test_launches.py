"""Every family's pass can be a graph, and a dense layer is a few kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.cuda.test_rollouts import Waits
from tests.families.cases import CASES, USUAL, model_of


class TorchKernels(TorchDispatchMode):
    """Notes each op of torch's that would be a kernel on a GPU: all but views and allocations."""

    def __init__(self, launched):
        super().__init__()
        self._launched = launched

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if not op.is_view and "empty" not in op.__name__:
            self._launched.append(op.__name__)
        return op(*arguments, **options or {})


@pytest.fixture
def launched(backend, monkeypatch):
    """The names of the kernels that would have run. None does, so the numbers mean nothing."""
    if backend.device.type == "cuda":
        pytest.skip("a graph's replay launches nothing from Python")
    from saguaro.ops.cuda.launcher import Launcher

    names = []
    monkeypatch.setattr(Launcher, "run", lambda launcher, kernel, *_, **__: names.append(kernel.__name__))
    return names


@pytest.mark.parametrize("precision", [{"dtype": "float16"}, {"quantization": "int4"}], ids=["plain", "int4"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "granite", "gemma3", "mistral", "ministral3"])
def test_a_dense_layer_is_nine_kernels(backend, launched, family, precision, tmp_path):
    model_type, changes = CASES.get(family, (family, {}))
    counts = []
    for layers in (2, 3):
        kinds = {"layer_types": ["sliding_attention"] * layers} if family == "gemma3" else {}
        model = tiny.random_model(model_type, **changes | kinds | {"num_hidden_layers": layers})
        runner = tiny.runner_for(tiny.save(model, tmp_path / str(layers)), backend, **precision)
        launched.clear()
        with TorchKernels(launched):
            runner.dummy_run(3)
        counts.append(len(launched))
    assert counts[1] - counts[0] == 9


@pytest.mark.parametrize("case", [*USUAL, "gemma4 unified"])
def test_no_family_leaves_the_graphs_or_waits_for_the_device(backend, launched, case, tmp_path, monkeypatch):
    from saguaro.ops.cuda import graphs

    runner = tiny.runner_for(tiny.save(model_of(case), tmp_path), backend)
    monkeypatch.delattr(graphs, "uploaded")
    launched.clear()
    with Waits() as waits:
        logits = runner.dummy_run(5)
    assert waits.sides == []
    assert isinstance(logits, torch.Tensor) and "_product" in launched
