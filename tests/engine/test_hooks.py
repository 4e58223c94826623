"""Logits processors, activations and steering: each against a reference, and all in a crowd."""

import asyncio
from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, Hooks, LogitsProcessor, RequestOutputKind, SamplingParams
from tests.engine.helpers import completion, counting_compiles, generate, greedy, prompt
from tests.narrowed_families import write_family
from tests.needs import slow
from tests.ops.backends import cpu_kernels
from tests.speculation.conftest import SIZES

WIDTH, VOCABULARY = 128, 512
TOTAL = LogitsProcessor(
    "total",
    arguments={"start": 0, "bonus": 1e4},
    init=lambda given: (given["start"], given["bonus"]),
    apply=lambda state, logits: logits.at[100 + state[0] % 3].add(state[1]),
    update=lambda state, token_id: ((state[0] * 5 + token_id + 1) % 1009, state[1]),
)
"""Favours one of three tokens, which depends on every token before it and on their order."""
PARITY = np.arange(VOCABULARY) % 2  # A constant large enough for JAX to pass as an argument.
ODD = LogitsProcessor("odd", lambda _, logits: jnp.where(PARITY, logits, jnp.nan))
HOOKS = Hooks(logits_processors=[TOTAL, ODD], activation_layers=[0, 1, -1], steering_layers=[0, 1])
VECTOR = 3 * np.random.default_rng(0).normal(size=WIDTH)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
SMALL = SIZES | {"max_num_batched_tokens": 8, "max_num_seqs": 2}


def totals(start, count):
    tokens = []
    for _ in range(count):
        tokens.append(100 + start % 3)
        start = (start * 5 + tokens[-1] + 1) % 1009
    return tokens


@pytest.fixture(scope="module")
def llm(tiny_folder):
    cpu_kernels()
    with LLM(tiny_folder, hooks=HOOKS, **SIZES) as llm:
        yield llm


def test_requests_choose_processors_and_their_arguments(llm):
    chosen = [{"total": {"start": 7}}, {"total": {}}, {"odd": {}}, {"total": {"bonus": 0}}, None]
    params = [greedy(extra_args=own, ignore_eos=True) for own in chosen]
    seven, default, odd, idle, plain = (
        output.outputs[0].token_ids for output in generate(llm, [prompt(9)] * 5, params)
    )
    assert (seven, default) == (totals(7, 16), totals(0, 16))
    assert {token % 2 for token in odd} == {1} != {token % 2 for token in plain}
    assert idle == plain


@pytest.mark.parametrize("shards", [slow(1), 2])
def test_hooks_agree_with_the_forward_pass(tiny_folder, shards):
    """A vector at layer 0 is the same as one added to every row of the embedding."""
    settings = SMALL | {"dtype": "float32", "tensor_parallel_size": shards}
    asked = greedy(max_tokens=5, activations=[1, -1], prompt_activations=[0, 1, 2])
    steered = replace(asked, steering={0: VECTOR}, extra_args={"total": {}, "odd": {}})
    with LLM(tiny_folder, hooks=HOOKS, **settings) as llm:
        outputs = generate(llm, [prompt(21)] * 2, [asked, steered])
        params = llm.params
        shifted = params | {"embedding": params["embedding"] + VECTOR.astype(np.float32)}
        for output, weights in zip(outputs, (params, shifted), strict=True):
            [reply] = output.outputs
            text = [output.prompt_token_ids + reply.token_ids]
            states = llm.forward(weights, text, layers=[0, 1, 2, -1]).hidden_states
            assert (list(output.prompt_activations), list(reply.activations)) == (
                [0, 1, 2],
                [1, -1],
            )
            for layer, rows in output.prompt_activations.items():
                np.testing.assert_allclose(rows, np.asarray(states[layer])[0, :21], atol=2e-3)
            for layer, rows in reply.activations.items():
                np.testing.assert_allclose(rows, np.asarray(states[layer])[0, 20:-1], atol=2e-3)


def test_a_vector_joins_the_stream_at_its_layer(llm):
    asked = greedy(max_tokens=0, prompt_activations=[0, 1])
    outputs = generate(llm, [prompt(40)] * 2, [asked, replace(asked, steering={1: VECTOR})])
    plain, steered = (output.prompt_activations for output in outputs)
    np.testing.assert_array_equal(steered[0], plain[0])
    np.testing.assert_allclose(steered[1] - plain[1], np.tile(VECTOR, (40, 1)), atol=1e-4)


def test_a_stream_carries_each_token_s_activations_once(llm, tiny_folder):
    params = greedy(max_tokens=6, activations=[1], prompt_activations=[-1], ignore_eos=True)
    [whole] = generate(llm, prompt(40), params)

    async def read(streaming):
        deltas = replace(params, output_kind=RequestOutputKind.DELTA)
        return [output async for output in streaming.generate(prompt(40), deltas)]

    with closing(AsyncLLM(tiny_folder, hooks=HOOKS, **SIZES)) as streaming:
        first, *later = parts = asyncio.run(read(streaming))
    np.testing.assert_equal(first.prompt_activations, whole.prompt_activations)
    assert all(part.prompt_activations is None for part in later)
    rows = np.concatenate([part.outputs[0].activations[1] for part in parts])
    np.testing.assert_array_equal(rows, whole.outputs[0].activations[1])


def cached_tokens(llm, width):
    """Of one prompt, under four kinds of steering and then under each again."""
    vector = np.ones(width)
    kinds = [None, {1: vector}, {1: -vector}, {0: vector}]
    params = [greedy(max_tokens=1, steering=kind) for kind in kinds * 2]
    return [generate(llm, prompt(40, 5), own)[0].num_cached_tokens for own in params]


def test_a_prefix_is_shared_only_under_the_same_steering(llm):
    assert cached_tokens(llm, WIDTH) == [0] * 4 + [32] * 4


@pytest.mark.slow
def test_nor_are_snapshots_or_offloaded_blocks(tmp_path):
    folder, hooks = write_family(tmp_path, "lfm2"), Hooks(steering_layers=[0, 1])
    settings = SIZES | {"num_gpu_blocks_override": 10, "max_model_len": 64}
    with LLM(folder, hooks=hooks, kv_offloading_size=0.1, **settings) as llm:
        assert cached_tokens(llm, llm._inputs.info.hooks.width) == [0] * 4 + [16] * 4
        assert llm._core.engine.scheduler.cache.host.hit_tokens > 0


def test_a_crowd_with_drafts_changes_nothing_and_compiles_nothing(llm, tiny_folder):
    kinds = [
        {"extra_args": {"total": {"start": 3}}, "activations": [1]},
        {"steering": {1: VECTOR}, "prompt_activations": [-1], "activations": [0, 2], "n": 2},
        {"extra_args": {"total": {"bonus": 12}}, "n": 3, "logprobs": 1, "frequency_penalty": 0.1},
        {},
        {"extra_args": {"odd": {}, "total": {}}, "steering": {0: VECTOR}},
        {"prompt_activations": [1], "prompt_logprobs": 0},
    ]
    prompts = [prompt(20 + 5 * index) for index in range(len(kinds))]
    params = [SamplingParams(seed=1, max_tokens=60, ignore_eos=True, **kind) for kind in kinds]
    alone = [generate(llm, *pair)[0] for pair in zip(prompts, params, strict=True)]
    outcomes = []
    with LLM(tiny_folder, hooks=HOOKS, speculative_config=NGRAM, **SIZES) as crowded:
        crowded._core.loop.observer = lambda stats: outcomes.extend(stats.draft_outcomes)
        crowded._core.loop.call(lambda engine: engine.runner.warm_up()).result()
        with counting_compiles() as compiled:
            together = generate(crowded, prompts, params)
        assert crowded._core.engine.scheduler.num_preemptions > 0
    assert not compiled
    assert {0, 1, 2} <= {accepted for _, accepted in outcomes}
    assert together[0].outputs[0].token_ids == totals(3, 60)
    for ours, expected in zip(together, alone, strict=True):
        assert ours.outputs == expected.outputs
        np.testing.assert_equal(ours.prompt_activations, expected.prompt_activations)
        for own, other in zip(ours.outputs, expected.outputs, strict=True):
            np.testing.assert_equal(own.activations, other.activations)


def test_an_engine_without_hooks_has_none_of_their_state_or_programs(llm, tiny_folder):
    with LLM(tiny_folder, hooks=Hooks(), **SIZES) as plain:
        hooked, executor = (own._core.engine.runner.executor for own in (llm, plain))
        added = {"start_processors", "replay_processors", "steer", "capture"}
        assert set(hooked.programs) - set(executor.programs) == added
        assert (
            executor.state.processors is executor.state.steering is executor.state.captured is None
        )
        params = greedy(logprobs=2)
        assert completion(plain, prompt(9), params) == completion(llm, prompt(9), params)


def test_a_stored_program_is_never_of_an_earlier_hook(tiny_folder):
    """The function stays the same object, and only an array that it reads is edited."""
    bias = np.zeros(VOCABULARY, np.float32)
    hooks = Hooks(logits_processors=[LogitsProcessor("bias", lambda _, logits: logits + bias)])
    params = greedy(max_tokens=1, extra_args={"bias": {}})
    for token in (300, 301):
        bias[:] = 1e4 * (np.arange(VOCABULARY) == token)
        with LLM(tiny_folder, hooks=hooks, **SMALL) as llm:
            bias[5] = 1e6  # Too late to count, though nothing is compiled yet.
            assert completion(llm, prompt(3), params).token_ids == [token]


def printing(state, logits):
    jax.debug.print("{}", logits)
    return logits


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"apply": lambda state, logits: 1 / 0}, "apply raised ZeroDivisionError"),
        ({"apply": lambda state, logits: logits[1:]}, r"apply must give float32\[512\], not .*511"),
        ({"apply": lambda state, logits: logits if state[0] else 0}, "apply raised Tracer"),
        ({"apply": printing}, "apply calls back into Python"),
        ({"update": lambda state, token_id: (state[0] / 2, state[1])}, "update must give"),
        ({"init": lambda given: given["absent"]}, "init raised KeyError"),
        ({"arguments": {"start": "one"}}, "argument 'start' must be"),
    ],
)
def test_a_bad_processor_fails_at_construction(tiny_folder, changes, problem):
    with pytest.raises(ValueError, match=f"^logits processor 'total': {problem}"):
        LLM(tiny_folder, hooks=Hooks(logits_processors=[replace(TOTAL, **changes)]))


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        ([TOTAL], "hooks must be"),
        (Hooks(logits_processors=[len]), "logits_processors must be"),
        (Hooks(logits_processors=[TOTAL, TOTAL]), "two logits processors have the name 'total'"),
        (Hooks(activation_layers=[3]), "activation_layers must be"),
        (Hooks(steering_layers=[-1]), "steering_layers must be"),
    ],
)
def test_bad_hooks_are_named(tiny_folder, hooks, problem):
    with pytest.raises(ValueError, match=f"^{problem}"):
        LLM(tiny_folder, hooks=hooks)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("extra_args", {"absent": {}}),
        ("extra_args", {"total": 3}),
        ("extra_args", {"total": {"absent": 3}}),
        ("extra_args", {"total": {"start": 1.5}}),
        ("extra_args", {"total": {"start": 2**40}}),
        ("extra_args", {"total": {"start": [1, 2]}}),
        ("activations", [3]),
        ("prompt_activations", [-4]),
        ("steering", {2: VECTOR}),
        ("steering", {1: VECTOR[1:]}),
    ],
)
def test_a_request_for_what_the_engine_lacks_is_refused(llm, field, value):
    with pytest.raises(ValueError, match=f"^{field} "):
        generate(llm, prompt(3), greedy(**{field: value}))
