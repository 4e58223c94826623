"""Every pair of features leaves a request's tokens and logprobs as they are with neither.

A new feature joins one of the four tables. On the CPU kernels, equal means bit for bit.
"""

import random
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest

from jaxserve import LoRARequest, SamplingParams, StructuredOutputsParams
from tests.engine.helpers import generate, prompt
from tests.engine.test_hooks import HOOKS, VECTOR
from tests.narrowed_families import write_family, write_family_adapter
from tests.needs import slow
from tests.pictures import shape
from tests.speculation import checkpoints as kinds
from tests.speculation.conftest import target  # noqa: F401
from tests.tiny_adapters import write_adapter
from tests.tiny_families import GEMMA3, QWEN3_MOE
from tests.tiny_model import CONFIG, write_tiny_model
from tests.tiny_smolvlm import FIRST_TAG, IMAGE, write_tiny_smolvlm

DRAFTERS = [kinds.ngram, kinds.draft_model, kinds.eagle3, kinds.mtp, kinds.dflash]
# Between them, these have each pair of engine features in all four states.
ENGINES = {
    "overlapped, cached, chunked": {},
    "in lockstep, uncached, whole": {
        "async_scheduling": False,
        "enable_prefix_caching": False,
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": 128,
        "scheduling_policy": "priority",
    },
    "in lockstep, cached, chunked": {"async_scheduling": False},
    "overlapped, uncached, chunked": {"enable_prefix_caching": False},
    "overlapped, cached, whole": {"enable_chunked_prefill": False, "max_num_batched_tokens": 128},
}
FIRST, SECOND, *MIXED = ENGINES
# These change the output, so each is compared with itself: alone, against all of the above.
ROUNDED = {"quantization": "int8", "enable_lora": True, "max_loras": 2}
VARIANTS = {
    "mimo": (None, ROUNDED | {"kv_cache_dtype": "fp8"}),
    "windows": (
        GEMMA3,
        ROUNDED | {"kv_cache_dtype": "int8_per_token_head"} | {"num_gpu_blocks_override": 32},
    ),
    "experts": (QWEN3_MOE, ROUNDED | {"kv_cache_dtype": "fp8"}),
}
FEW = list(range(295, 300))  # So few tokens that the text repeats, and lookups succeed.
REQUESTS = [
    {"temperature": 0},
    {"temperature": 6, "logprobs": 3, "prompt_logprobs": 1},
    {"temperature": 6, "n": 3, "top_k": 200, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 6, "repetition_penalty": 3, "frequency_penalty": 2, "presence_penalty": 2},
    {"temperature": 3, "allowed_token_ids": FEW, "frequency_penalty": 1, "logit_bias": {296: 2}},
    {"temperature": 6, "stop_token_ids": list(range(100, 160)), "min_tokens": 11},
    {"temperature": 6, "stop": ["e", "o"], "min_tokens": 5, "logprobs": 0},
    {"temperature": 6, "max_tokens": None, "ignore_eos": True},
    {"temperature": 6, "max_tokens": 2},
    {"temperature": 2, "n": 2, "structured_outputs": StructuredOutputsParams(regex="(a|b ){30}")},
    {"temperature": 6, "structured_outputs": StructuredOutputsParams(json_object=True)}
    | {"logprobs": 2, "frequency_penalty": 1, "stop": ["}"], "min_tokens": 4},
    {"temperature": 3, "allowed_token_ids": FEW, "bad_words": ["ekek", "emel", "en"]},
]


def run(llm, together, adapters=(None,), hooks=({},), images=()):
    """Every prompt opens alike. Together they overfill the pool."""
    opening = prompt(20)["prompt_token_ids"]
    prompts = [
        {"prompt_token_ids": opening + prompt(4 * i, i)["prompt_token_ids"]}
        for i in range(len(REQUESTS))
    ]
    for own, image in zip(prompts, cycle(images)):
        own["prompt_token_ids"] = [min(token, FIRST_TAG - 1) for token in own["prompt_token_ids"]]
        own["prompt_token_ids"].insert(10, IMAGE)
        own["multi_modal_data"] = {"image": image}
    params = [
        SamplingParams(**{"seed": i, "max_tokens": 48} | options | hooks[i % len(hooks)])
        for i, options in enumerate(REQUESTS)
    ]
    adapters = list(islice(cycle(adapters), len(prompts)))
    if together:
        outputs = generate(llm, prompts, params, lora_request=adapters)
    else:
        requests = zip(prompts, params, adapters, strict=True)
        outputs = [generate(llm, *pair, lora_request=adapter)[0] for *pair, adapter in requests]
    llm._core.engine.scheduler.check()
    return [replace(output, request_id="", num_cached_tokens=0) for output in outputs]


@pytest.fixture(scope="module")
def plain(target):  # noqa: F811
    with target.engine(**ENGINES[SECOND]) as llm:
        outputs = run(llm, together=False)
    assert {output.outputs[0].finish_reason for output in outputs} == {"stop", "length"}
    return outputs


@pytest.mark.parametrize(
    ("drafter", "adaptive", "engine"),
    [
        (None, False, FIRST),
        *((drafter, False, engine) for drafter in DRAFTERS for engine in (FIRST, SECOND)),
        *((drafter, True, engine) for drafter, engine in zip(DRAFTERS, cycle(MIXED))),
    ],
)
def test_output_is_unchanged(target, plain, tmp_path, drafter, adaptive, engine):  # noqa: F811
    setting = drafter and kinds.write_drafter(drafter, tmp_path, None).setting | {
        "adaptive": adaptive
    }
    with target.engine(setting, **ENGINES[engine]) as llm:
        if adaptive:  # The real choice depends on timings, and might never draft.
            rng = random.Random(0)
            llm._core.engine.speculator._length.choose = lambda requests, _, most: {
                request: rng.randint(1, most) for request in requests if rng.random() < 0.5
            }
        assert run(llm, together=True) == plain
        scheduler = llm._core.engine.scheduler
    assert scheduler.num_preemptions > 0
    assert (scheduler.cache.prefixes.hit_tokens > 0) == ("uncached" not in engine)
    if drafter:
        assert any(accepted == 0 for _, accepted in llm.outcomes)
        assert any(accepted > 0 for _, accepted in llm.outcomes)


@pytest.mark.parametrize(
    ("variant", "drafters"),
    [
        slow("mimo", [kinds.mtp]),
        ("windows", [kinds.ngram]),
        slow("windows", [kinds.draft_model, kinds.eagle3, kinds.dflash]),
        ("experts", [kinds.ngram]),
    ],
)
def test_with_quantisation_adapters_offload_and_pacing(target, tmp_path, variant, drafters):  # noqa: F811
    family, settings = VARIANTS[variant]
    if family:
        target = target._replace(
            folder=write_tiny_model(tmp_path / "model", tokenizer=True, **family)
        )
    model, name = CONFIG | (family or kinds.TARGET), "rank_stabilised" if family else "every"
    adapters = [None] + [
        LoRARequest(
            name, alpha, write_adapter(tmp_path / str(alpha), name, model, lora_alpha=alpha)
        )
        for alpha in (1, 2, 3)
    ]
    with target.engine(**settings | ENGINES[SECOND]) as llm:
        alone = run(llm, False, adapters)
    for drafter in drafters:
        setting = kinds.write_drafter(drafter, tmp_path / drafter.__name__, None).setting
        with target.engine(setting, kv_offloading_size=0.1, target_itl_ms=2, **settings) as llm:
            assert run(llm, True, adapters) == run(llm, True, adapters) == alone
            scheduler = llm._core.engine.scheduler
        assert scheduler.num_preemptions > 0 and scheduler.cache.host.hit_tokens > 0
        assert {accepted > 0 for _, accepted in llm.outcomes} == {False, True}


@pytest.mark.parametrize(
    ("family", "drafters", "kv_cache_dtype"),
    [
        ("qwen3_5", [kinds.ngram], "int8_per_token_head"),
        slow("nemotron_h", [kinds.draft_model, kinds.eagle3, kinds.dflash], "auto"),
        slow("lfm2", [kinds.ngram], "fp8"),
    ],
)
def test_with_recurrent_layers_too(target, tmp_path, family, drafters, kv_cache_dtype):  # noqa: F811
    target = target._replace(folder=write_family(tmp_path / "model", family, tokenizer=True))
    adapters = [None, LoRARequest("a", 1, write_family_adapter(tmp_path / "lora", family))]
    settings = ROUNDED | {"kv_cache_dtype": kv_cache_dtype, "num_gpu_blocks_override": 24}
    with target.engine(**settings | ENGINES[SECOND]) as llm:
        alone = run(llm, False, adapters)
    for drafter in drafters:
        setting = kinds.write_drafter(drafter, tmp_path / drafter.__name__, None).setting
        with target.engine(setting, kv_offloading_size=0.1, **settings) as llm:
            assert run(llm, True, adapters) == run(llm, True, adapters) == alone
            scheduler = llm._core.engine.scheduler
        assert scheduler.num_preemptions > 0 and scheduler.cache.host.hit_tokens > 0
        assert {accepted > 0 for _, accepted in llm.outcomes} == {False, True}


@pytest.mark.slow
def test_with_hooks_and_drafts_made_on_the_device(target, tmp_path):  # noqa: F811
    uses = [
        {"extra_args": {"total": {"bonus": 9}}, "activations": [1]},
        {"steering": {1: VECTOR / 30}, "activations": [-1]},
        {},
        {"extra_args": {"odd": {}}, "prompt_activations": [0]},
        {"steering": {0: VECTOR / 30}, "extra_args": {"total": {"bonus": 20}}},
    ]
    with target.engine(hooks=HOOKS, **ENGINES[SECOND]) as llm:
        alone = run(llm, False, hooks=uses)
    setting = kinds.write_drafter(kinds.eagle3, tmp_path, None).setting | {"adaptive": False}
    with target.engine(setting, hooks=HOOKS, kv_offloading_size=0.1) as llm:
        together = run(llm, True, hooks=uses)
        assert llm._core.engine.scheduler.num_preemptions > 0
    assert together == alone
    assert {accepted > 0 for _, accepted in llm.outcomes} == {False, True}
    for ours, expected in zip(together, alone, strict=True):
        np.testing.assert_equal(ours.prompt_activations, expected.prompt_activations)
        np.testing.assert_equal(ours.outputs[-1].activations, expected.outputs[-1].activations)


@pytest.mark.parametrize("drafter", [kinds.ngram, slow(kinds.eagle3), slow(kinds.draft_model)])
def test_with_images_too(target, tmp_path, drafter):  # noqa: F811
    target = target._replace(folder=write_tiny_smolvlm(tmp_path / "model", num_hidden_layers=4))
    images = [shape("ellipse", colour) for colour in ("red", "green", "blue")]
    adapters = [None, LoRARequest("a", 1, write_adapter(tmp_path / "lora", "every", CONFIG))]
    settings = ROUNDED | {"mm_processor_kwargs": {"do_image_splitting": False}}
    with target.engine(**settings | ENGINES[SECOND]) as llm:
        alone = run(llm, False, adapters, images=images)
    setting = kinds.write_drafter(drafter, tmp_path / "drafter", None).setting
    with target.engine(setting, kv_offloading_size=0.1, target_itl_ms=2, **settings) as llm:
        assert run(llm, True, adapters, images=images) == alone
        assert run(llm, True, adapters, images=images) == alone
        scheduler = llm._core.engine.scheduler
    assert scheduler.num_preemptions > 0 and scheduler.cache.host.hit_tokens > 0
    assert llm.outcomes and scheduler.images.num_encoded == len(images)
