import pytest

from jaxserve import LLM
from tests.ops.backends import cpu_kernels


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def tiny_llm(request, tiny_folder):
    """On plain XLA, and on the default CPU kernels."""
    if request.param == "bfloat16":
        cpu_kernels()
    with LLM(tiny_folder, dtype=request.param, max_num_seqs=16, max_num_batched_tokens=64) as llm:
        yield llm
