import functools

import pytest

from tests import tiny
from tests.families.cases import model_of


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda case: tiny.save(model_of(case), tmp_path_factory.mktemp("family")))
