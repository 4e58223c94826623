import os

import pytest

from tests.tiny_model import write_tiny_model

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "4")  # With fewer threads, Mosaic's interpreter deadlocks.


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)
