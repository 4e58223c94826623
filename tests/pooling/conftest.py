from functools import cache

import pytest

from tests.pooling.models import write


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda name: write(name, tmp_path_factory.mktemp(name)))
