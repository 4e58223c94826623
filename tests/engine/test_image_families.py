"""Gemma 3's and Qwen's images against transformers, through the paged engine."""

from contextlib import ExitStack
from functools import cache
from unittest import mock

import pytest

from jaxserve import LLM
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.models.registry import read_spec
from jaxserve.vision.registry import read_vision
from tests.engine.helpers import counting_compiles, generate, greedy, on_engine, prompt
from tests.engine.test_families import preempting_once, scoring_error
from tests.engine.test_reference import assert_near_reference
from tests.image_families import (
    CONFIGS,
    PROMPTS,
    image_prompt,
    picture,
    recorded,
    write_image_family,
)
from tests.needs import slow
from tests.ops.backends import cpu_kernels
from tests.reference import Case

SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "max_model_len": 256}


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


@pytest.fixture(scope="module")
def engine_of(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def start(family):
            folder = write_image_family(tmp_path_factory.mktemp(family), family)
            return stack.enter_context(LLM(folder, dtype="float32", **SIZES))

        yield start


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
def test_float32(engine_of, family, hits):
    llm = engine_of(family)
    llm.reset_prefix_cache()
    check(llm, family, prompt_logprobs=0)
    cached = check(llm, family)
    with preempting_once(llm):
        check(llm, family)
    assert [output.num_cached_tokens for output in cached] == hits


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_samples_share_a_prompt_and_nothing_compiles(engine_of, family):
    (llm := engine_of(family)).warm_up()
    llm.reset_prefix_cache()
    with counting_compiles() as compiled:
        (output,) = run(llm, family, ["three"], n=3, temperature=1, top_k=1)
    assert [own.token_ids for own in output.outputs] == [case_of(family, "three").token_ids] * 3
    assert not compiled


def test_text_goes_on_between_the_stages_of_a_large_image(engine_of):
    (llm := engine_of("qwen3_vl")).reset_prefix_cache()
    scheduler, plans = llm._core.engine.scheduler, []

    def noting(drafts, schedule=scheduler.schedule):
        plans.append(schedule(drafts))
        return plans[-1]

    prompts, params = [prompt(3), image_prompt("qwen3_vl", "three")], greedy(max_tokens=20)
    with mock.patch.object(scheduler, "schedule", noting):
        _, output = generate(llm, prompts, params)
    staged = [(own, plan) for plan in plans for own in plan.encodings if own.tile.num_tokens > 64]
    assert [own.stages for own, _ in staged] == [range(1), range(1, 2), range(2, 3)]
    assert all(plan.chunks[0].sequence.prompt_len == 3 for _, plan in staged)
    assert output.outputs[0].token_ids == case_of("qwen3_vl", "three").token_ids


def test_a_small_image_may_come_between_the_stages_of_a_large_one(engine_of):
    (llm := engine_of("qwen3_vl")).reset_prefix_cache()
    large = image_prompt("qwen3_vl", "one") | {"prompt": "a<|image_pad|>"}
    small = {"prompt": "<|image_pad|>" * 7}
    small["multi_modal_data"] = {"image": [picture(16, 13 + n) for n in range(7)]}
    params = greedy(max_tokens=1, logprobs=0)
    together, _ = generate(llm, [large, small], params)
    llm.reset_prefix_cache()
    (alone,) = generate(llm, large, params)
    expected = pytest.approx(alone.outputs[0].cumulative_logprob, abs=1e-4)
    assert together.outputs[0].cumulative_logprob == expected


@pytest.mark.slow
@pytest.mark.parametrize(("family", "devices"), [("gemma3", 1), ("qwen3_vl", 2)])
def test_speculation(tmp_path, family, devices):
    folder = write_image_family(tmp_path, family)
    drafts = {"method": "ngram", "prompt_lookup_min": 1}
    if family == "qwen3_vl":  # Its own decoder, which sees no image.
        drafts = {"model": str(folder)}
    drafts |= {"num_speculative_tokens": 2, "adaptive": False}
    settings = SIZES | {"speculative_config": drafts, "tensor_parallel_size": devices}
    settings |= {"max_num_batched_tokens": 4, "max_num_seqs": 1}  # Few programs.
    with LLM(folder, dtype="float32", **settings) as llm:
        check(llm, family)


@pytest.mark.parametrize("family", ["gemma3", slow("qwen3_vl")])
def test_the_cpu_kernels_stay_near(tmp_path, family):
    cpu_kernels()
    settings = SIZES | {"max_num_batched_tokens": 64, "max_num_seqs": 1, "max_model_len": 64}
    with LLM(write_image_family(tmp_path, family), **settings, attention_backend="cpu") as llm:
        params = greedy(max_tokens=1, prompt_logprobs=0)
        (output,) = generate(llm, image_prompt(family, "one"), params)
    assert scoring_error(output, case_of(family, "one")) < 0.04


def vision_of(folder, family, settings, **changes):
    config_json, config = CONFIGS[family] | changes, EngineConfig(model=str(folder), **settings)
    return read_vision(config, folder, config_json, read_spec(config_json))


@pytest.mark.parametrize(("kwargs", "tokens"), [({}, 6400), ({"max_pixels": 64 * 4096}, 4096)])
def test_qwens_own_limit_holds_unless_max_pixels_is_given(tmp_path, kwargs, tokens):
    folder = write_image_family(tmp_path, "qwen3_vl")
    size = {"shortest_edge": 64, "longest_edge": 64 * 6400}
    settings = {"mm_processor_kwargs": {"size": size} | kwargs, "max_model_len": 8192}
    vision = vision_of(folder, "qwen3_vl", settings)
    (tile,) = vision.preprocessor.prepare(picture(1280, 1280), list).tiles
    assert (tile.num_tokens, tile.size) == (tokens, vision.sizes[-1])


@pytest.mark.parametrize(
    ("family", "kwargs", "changes", "message"),
    [
        ("gemma3", {"do_pan_and_scan": True}, {}, "do_pan_and_scan"),
        ("gemma3", {}, {"mm_tokens_per_image": 25}, "mm_tokens_per_image"),
        ("qwen3_vl", {"merge_size": 1}, {}, "merge_size must be 2"),
        ("qwen3_vl", {"max_pixels": "many"}, {}, "max_pixels must be a positive integer"),
        ("qwen3_vl", {}, {"vision_config": {"depth": 3}}, "deepstack_visual_indexes"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, family, kwargs, changes, message):
    folder = write_image_family(tmp_path, family)
    with pytest.raises(StartupError, match=message):
        vision_of(folder, family, {"mm_processor_kwargs": kwargs}, **changes)
