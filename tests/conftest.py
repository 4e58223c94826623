import os
from pathlib import Path

import pytest

CACHE = Path(__file__).parents[1] / ".test_cache"

# In the environment, so that the processes which tests start have them too.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "4")  # With fewer threads, Mosaic's interpreter deadlocks.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve the rest.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # As the command sets it.
os.environ.setdefault("JAXSERVE_CACHE_DIR", str(CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests too.")


def pytest_configure(config):
    import jax

    from jaxserve.compilation.folder import cache_dir

    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all") or any("::" in argument for argument in config.args):
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tiny models take far longer to compile than to run, and LLVM's passes are half of that."""
    import jax

    is_quick = not item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(is_quick))


@pytest.fixture
def nothing_stored():
    """For a test that patches traced code, which no stored program's key would notice."""
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", True)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    from tests.tiny_model import write_agent_model

    return write_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def smollm_folder():
    """Downloaded by name, as the README's first command does."""
    from jaxserve.models.files import ModelFiles
    from tests.reference import SMOLLM

    return ModelFiles.open(SMOLLM).with_weights()
