"""For tests that compile for an NVIDIA GPU on a machine that has none."""

from benchmarks.gpu import deviceless
from tests.needs import give_up


def require_cuda_compiler():
    if missing := deviceless.missing_packages():
        give_up(f"compiling for a GPU needs {', '.join(missing)}")
