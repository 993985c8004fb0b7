import pytest

from saguaro.engine.driver import Driver
from saguaro.launch import assembly
from tests import tiny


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
