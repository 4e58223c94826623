import jax
import pytest

from jaxserve import LLM
from tests.engine.helpers import generate, greedy, prompt
from tests.ops.backends import cpu_kernels

SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 4, "num_gpu_blocks_override": 32}


@pytest.fixture
def llm(tiny_folder):
    cpu_kernels()
    with LLM(tiny_folder, **SIZES) as llm:
        yield llm


def changed(params):
    """Float32 masters of other weights."""
    return jax.tree.map(lambda array: 1.25 * array.astype("float32"), params)


def run(llm, seed=0, length=40, **options):
    return generate(llm, prompt(length, seed), greedy(max_tokens=6, logprobs=0), **options)[0]


def result(output):
    return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob
