import jax
import pytest

from jaxserve import LLM
from tests.engine.helpers import counting_compiles, generate, greedy, on_engine, prompt
from tests.ops.backends import cpu_kernels

BLOCK_GIB = 16 * 2 * 2 * 2 * 64 * 2 / 2**30
SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "num_gpu_blocks_override": 16}
PARAMS = greedy(max_tokens=4, logprobs=0)


def engine(folder, host_blocks, **settings):
    cpu_kernels()
    return LLM(folder, kv_offloading_size=host_blocks * BLOCK_GIB, **SIZES | settings)


def run(llm, seed):
    return generate(llm, prompt(250, seed), PARAMS)[0]


@pytest.mark.parametrize("settings", [{}, {"dtype": "float32", "kv_cache_dtype": "fp8"}])
def test_an_evicted_prefix_is_restored_with_no_compiling(tiny_folder, settings):
    with engine(tiny_folder, 64, **settings | {"max_num_batched_tokens": 4}) as llm:
        on_engine(llm, lambda engine: engine.runner.warm_up())
        with counting_compiles() as compiles:
            first, _, again = run(llm, 0), run(llm, 1), run(llm, 0)
            run(llm, 1)
            assert llm.reset_prefix_cache()
            forgotten = run(llm, 0)
        assert llm._core.engine.scheduler.cache.host.hit_tokens == 2 * 240
    assert (again.num_cached_tokens, forgotten.num_cached_tokens, compiles) == (240, 0, [])
    assert again.outputs[0].token_ids == first.outputs[0].token_ids
    assert again.outputs[0].cumulative_logprob == pytest.approx(first.outputs[0].cumulative_logprob)


def test_a_small_host_tier_keeps_the_start_of_a_prefix_within_its_size(tiny_folder):
    with engine(tiny_folder, 5.5) as llm:
        first, _, again = run(llm, 0), run(llm, 1), run(llm, 0)
        held = sum(
            s._kept.nbytes for s in jax.tree.leaves(llm._core.engine._offloader._pool._stores)
        )
    assert (again.num_cached_tokens, held / 2**30) == (5 * 16, 5 * BLOCK_GIB)
    assert again.outputs == first.outputs


def test_a_preempted_request_resumes_without_recomputing(tiny_folder):
    prompts, params = [prompt(60, seed) for seed in (0, 1)], greedy(max_tokens=190, logprobs=0)
    with engine(tiny_folder, 64) as llm:
        computed = []
        llm._core.loop.observer = lambda stats: computed.append(stats.step_tokens)
        together = generate(llm, prompts, params)
        assert llm._core.engine.scheduler.num_preemptions == 1
        assert sum(computed) <= 2 * 250 + 16
        llm.reset_prefix_cache()
        assert generate(llm, prompts[1], params)[0].outputs == together[1].outputs


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offloading_size": 1e-9}, "one block"),
        ({"kv_offloading_size": 1e9}, "has free"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "enable_prefix_caching"),
    ],
)
def test_sizes_that_cannot_work_are_refused(tiny_folder, settings, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_folder, **settings)
