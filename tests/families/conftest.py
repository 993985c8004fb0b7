import functools

import pytest

from tests import tiny
from tests.families.cases import model_of


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder(case, is_draft=False):
        model = tiny.perturbed(model_of(case), 0.004) if is_draft else model_of(case)
        return tiny.save(model, tmp_path_factory.mktemp("family"))

    return folder
