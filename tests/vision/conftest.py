import functools

import pytest

from tests.vision.models import seeing


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return functools.cache(lambda case: seeing(case).save(tmp_path_factory.mktemp("seeing")))
