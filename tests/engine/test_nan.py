import pytest

from jaxserve import LLM
from tests.engine.helpers import completion, generate, greedy, on_engine, prompt
from tests.tiny_model import poison, write_tiny_model

POISON = 0


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def llm(request, tmp_path_factory):
    poison(folder := write_tiny_model(tmp_path_factory.mktemp("poisoned")), POISON)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 16}
    with LLM(folder, dtype=request.param, **sizes) as llm:
        yield llm


def test_it_fails_alone_though_others_share_its_blocks(llm):
    opening = prompt(35)["prompt_token_ids"]
    good, bad = ({"prompt_token_ids": [*opening, last, 9]} for last in (9, POISON))
    expected = completion(llm, good, greedy()).token_ids
    assert llm.reset_prefix_cache()

    failed, beside = generate(llm, [bad, good], [greedy(n=2, prompt_logprobs=0), greedy()])
    for sample in failed.outputs:
        assert (sample.finish_reason, sample.token_ids) == ("error", [])
        assert "NaN" in sample.stop_reason
    assert beside.outputs[0].token_ids == expected

    assert llm.reset_prefix_cache()
    generate(llm, bad, greedy())
    [after] = generate(llm, good, greedy())
    assert (after.outputs[0].token_ids, after.num_cached_tokens) == (expected, 0)
    assert (
        on_engine(llm, lambda engine: engine.scheduler.check() or engine.scheduler.cache.pool.usage)
        == 0
    )


def test_tokens_from_before_the_nan_are_kept(llm):
    sample = completion(llm, prompt(5), greedy(logit_bias={POISON: 100}, logprobs=0))
    assert (sample.finish_reason, sample.token_ids, len(sample.logprobs)) == ("error", [POISON], 1)
