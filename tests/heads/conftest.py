import functools

import pytest

from tests.heads.oracles import HEADS, IN_SPECULATORS


@pytest.fixture(scope="session")
def oracle_of(tmp_path_factory):
    @functools.cache
    def oracle(name):
        kind, options = (HEADS | IN_SPECULATORS)[name]
        return kind(tmp_path_factory.mktemp("head"), **options)

    return oracle
