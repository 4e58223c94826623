import os
import shutil
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "4")  # With fewer threads, Mosaic's interpreter deadlocks.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve the rest.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # As the command sets it.


def pytest_configure(config):
    """Many engines compile the same programs, so a run's workers share a cache of their own."""
    import jax

    if "TEST_RUN_CACHE" not in os.environ:
        folder = os.environ["TEST_RUN_CACHE"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", os.environ["TEST_RUN_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)


@pytest.fixture(scope="session")
def smollm_folder():
    """Fetched file by file, which also works through a mirror whose listing is out of step."""
    from huggingface_hub import hf_hub_download

    from tests.reference import SMOLLM

    names = "config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"
    for name in names:
        hf_hub_download(SMOLLM, f"{name}.json")
    return Path(hf_hub_download(SMOLLM, "model.safetensors")).parent
