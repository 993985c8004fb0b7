import json

import pytest

from saguaro.engine.driver import Driver
from saguaro.launch import assembly
from tests import tiny


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def generate(saguaro, target, tmp_path, out):
    """Runs these lines, each a text or a JSON value. Gives the exit status, the file's results and the errors."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(lines, *flags, model=target, name="in.jsonl"):
        prompts = tmp_path / name
        prompts.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        usual = ["--prompts", prompts, "--output", out, "--seed", 3, "--max-tokens", 6]
        code, _, errors = saguaro("generate", model, *usual, *flags)
        stored = out.read_bytes().splitlines() if out.exists() else []
        return code, [json.loads(line, parse_constant=refuse) for line in stored], errors

    return run


@pytest.fixture
def says(monkeypatch):
    """Makes the model of the next commands answer with this text."""
    assemble = assembly.assemble

    def set_answer(text):
        def reciting(*arguments, **options):
            parts = assemble(*arguments, **options)
            tiny.recite(parts, text, monkeypatch)
            return parts

        monkeypatch.setattr(assembly, "assemble", reciting)

    return set_answer


@pytest.fixture
def asked(monkeypatch):
    """The prompts that ran, as the chat template wrote them."""
    prompts, run = [], Driver.pieces

    def noted(driver, request):
        prompts.append(request.text.removeprefix("<s>").removesuffix("[assistant]"))
        return run(driver, request)

    monkeypatch.setattr(Driver, "pieces", noted)
    return prompts
