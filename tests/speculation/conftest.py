from typing import NamedTuple

import pytest

from jaxserve import LLM
from tests.ops.backends import cpu_kernels
from tests.speculation.checkpoints import write_target

# A budget that chunks most prompts, and a pool that a few long requests overfill.
SIZES = {
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 16,
    "max_model_len": 128,
}


class Target(NamedTuple):
    folder: object
    weights: object

    def engine(self, speculation=None, **settings):
        """Its `outcomes` gathers how many tokens were drafted and accepted."""
        if settings.get("dtype") != "float32":
            cpu_kernels()
        llm = LLM(self.folder, speculative_config=speculation, **SIZES | settings)
        outcomes = llm.outcomes = []
        llm._core.loop.observer = lambda stats: outcomes.extend(stats.draft_outcomes)
        return llm


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return Target(folder, write_target(folder))
