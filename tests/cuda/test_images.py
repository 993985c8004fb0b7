"""Images in the GPU kernels."""

from dataclasses import replace

import pytest

pytest.importorskip("PIL", reason="the GPU benchmark's bundle has no room for Pillow")

from saguaro import LLM
from tests.logprobs import SCORED, assert_as_oracle
from tests.vision.models import picture, question, seeing

SHORT = replace(SCORED, max_tokens=2)


@pytest.mark.parametrize("case", ["qwen3-vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_an_image(case, backend, device, tmp_path):
    asked = question(picture(0, 24, 16), "?")
    _, tensors = seeing(case).inputs(asked)
    with LLM(seeing(case).save(tmp_path), mode="ar", backend="triton", device=device, max_model_len=128) as llm:
        [result] = llm.chat(asked, SHORT)
    assert_as_oracle(result, lambda ids: seeing(case).logits(ids, tensors), 0.02)
