"""Gemma 3's and Qwen's images against transformers, through the paged engine."""

import pytest

from jaxserve import LLM
from tests.engine.helpers import generate, greedy, on_engine
from tests.engine.test_families import preempting_once
from tests.engine.test_reference import assert_near_reference
from tests.image_families import PROMPTS, image_prompt, recorded, write_image_family
from tests.needs import slow
from tests.reference import Case

SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "max_model_len": 256}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def case_of(family, name):
    return Case(**recorded()[f"{family}/{name}"])


def run(llm, family, names=tuple(PROMPTS), **options):
    params = greedy(max_tokens=20, ignore_eos=True, logprobs=10, **options)
    return generate(llm, [image_prompt(family, name) for name in names], params)


def check(llm, family, names=tuple(PROMPTS), **options):
    outputs = run(llm, family, names, **options)
    for output, name in zip(outputs, names, strict=True):
        assert output.prompt_token_ids == case_of(family, name).prompt_token_ids
        assert_near_reference(output, case_of(family, name), 1e-3, same_tokens=True)
    on_engine(llm, lambda engine: engine.scheduler.check())
    return outputs


@pytest.mark.parametrize(
    ("family", "hits"),
    [
        ("gemma3", [0, 0, 48]),  # Any longer would end within an image.
        ("qwen3_vl", [48, 48, 128]),
        ("qwen3_5", [32, 32, 112]),
        slow("qwen3_vl_moe", [48, 48, 128]),
        slow("qwen3_5_moe", [32, 32, 112]),
    ],
)
def test_float32(tmp_path, family, hits):
    with LLM(write_image_family(tmp_path, family), dtype="float32", **SIZES) as llm:
        check(llm, family, prompt_logprobs=0)
        cached = check(llm, family)
        with preempting_once(llm):
            check(llm, family)
    assert [output.num_cached_tokens for output in cached] == hits
