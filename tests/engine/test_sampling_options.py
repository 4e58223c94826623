"""Each option end to end, against arithmetic done here on the model's own logprobs."""

from collections import Counter

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.engine.helpers import completion, generate, greedy, prompt, token_ids
from tests.ops.backends import cpu_kernels
from tests.tiny_model import EOS

FORCE_EOS = {EOS: 100}
MIXED = [
    greedy(),
    SamplingParams(seed=1),
    SamplingParams(seed=2**64 - 1, top_k=5, logprobs=2),
    SamplingParams(seed=3, top_p=0.7, temperature=1.3, prompt_logprobs=1),
    SamplingParams(seed=4, min_p=0.2, repetition_penalty=1.5, n=2),
    greedy(frequency_penalty=1, presence_penalty=-0.5, logit_bias={7: 5}),
    SamplingParams(seed=5, allowed_token_ids=[EOS, 9, 10], min_tokens=6),
]


def test_options_are_per_request_within_one_batch(tiny_llm):
    prompts = [prompt(5 + 9 * index, index) for index in range(len(MIXED))]
    alone = [generate(tiny_llm, *pair)[0] for pair in zip(prompts, MIXED, strict=True)]
    assert token_ids(generate(tiny_llm, prompts, MIXED)) == token_ids(alone)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"frequency_penalty": 0.6},
        {"presence_penalty": 1.9},
        {"frequency_penalty": -0.3, "presence_penalty": 1, "logit_bias": {11: 2.5}},
    ],
)
def test_penalties_follow_their_formulas(tiny_llm, options):
    allowed, asked = list(range(10, 40)), [10, 20, 30, 12]
    params = greedy(allowed_token_ids=allowed, max_tokens=12, **options)
    output = completion(tiny_llm, {"prompt_token_ids": asked}, params).token_ids
    plain = greedy(allowed_token_ids=allowed, max_tokens=12)
    assert output != completion(tiny_llm, {"prompt_token_ids": asked}, plain).token_ids

    for count, token in enumerate(output):
        seen = output[:count]
        logits = last_logits(tiny_llm, asked + seen)

        def adjusted(candidate, logits=logits, seen=seen):
            value = logits[candidate] + options.get("logit_bias", {}).get(candidate, 0)
            if candidate in asked + seen:
                value *= params.repetition_penalty ** (-1 if value > 0 else 1)
            value -= params.frequency_penalty * seen.count(candidate)
            return value - params.presence_penalty * (candidate in seen)

        assert token == max(allowed, key=adjusted)


def last_logits(llm, ids):
    """The repetition penalty depends on a logit's sign, which logprobs don't keep."""
    completion(llm, {"prompt_token_ids": ids}, greedy(max_tokens=1))
    runner = llm._core.engine.runner
    activations, weights = runner.executor.state.activations, runner.executor.state.weights
    head = runner.model.decoder(weights).ends.head
    return np.asarray(head(activations.hidden[activations.logit_indices[:1]], np.int32(1)))[0]


@pytest.mark.parametrize(
    ("options", "keep"),
    [
        ({"top_k": 4}, lambda p: np.arange(len(p)) < 4),
        ({"top_k": 6, "top_p": 0.8}, lambda p: (np.cumsum(p) - p) / p[:6].sum() < 0.8),
        ({"min_p": 0.3}, lambda p: p >= 0.3 * p[0]),
    ],
)
def test_samples_follow_the_truncated_distribution(tiny_llm, options, keep):
    n, temperature = 1000, 1.4
    [top] = completion(tiny_llm, prompt(3), greedy(max_tokens=1, logprobs=20)).logprobs
    weights = np.exp(np.array([entry.logprob for entry in top.values()]) / temperature)
    kept = keep(weights)
    assert 1 < kept.sum() < 20
    expected = n * weights[kept] / weights[kept].sum()

    params = SamplingParams(n=n, seed=0, temperature=temperature, max_tokens=1, **options)
    counts = Counter(
        sample.token_ids[0] for sample in generate(tiny_llm, prompt(3), params)[0].outputs
    )
    survivors = np.array(list(top))[kept].tolist()
    assert set(counts) == set(survivors)
    observed = np.array([counts[token] for token in survivors])
    assert (np.abs(observed - expected) < 4 * np.sqrt(expected)).all()


def test_all_64_bits_of_a_seed_count(tiny_llm):
    seeds = [5, 5 + 2**32, 5 + 2**63, -5, 5]
    outputs = token_ids(
        generate(tiny_llm, [prompt(4)] * 5, [SamplingParams(seed=s) for s in seeds])
    )
    assert outputs[0] == outputs[4]
    assert len({tuple(samples[0]) for samples in outputs}) == 4


def test_sample_i_uses_seed_plus_i_and_the_prompt_is_computed_once(tiny_llm):
    asked = prompt(37, seed=91)
    step_tokens = []
    tiny_llm._core.loop.observer = lambda stats: step_tokens.append(stats.step_tokens)
    [together] = token_ids(generate(tiny_llm, asked, SamplingParams(n=3, seed=8, max_tokens=4)))
    tiny_llm._core.loop.observer = None
    assert sum(step_tokens) == 36 + 3 * 4
    apart = [SamplingParams(seed=8 + index, max_tokens=4) for index in range(3)]
    assert together == [samples[0] for samples in token_ids(generate(tiny_llm, [asked] * 3, apart))]


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-12}, {"temperature": 5e-324}, {"top_p": 1e-12}, {"min_p": 1}]
)
def test_extreme_options_give_the_greedy_tokens(tiny_llm, options):
    output = completion(tiny_llm, prompt(6), SamplingParams(logprobs=0, **options))
    assert output.token_ids == completion(tiny_llm, prompt(6), greedy()).token_ids
    assert np.isfinite(output.cumulative_logprob)


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [({}, 1, "stop"), ({"min_tokens": 5}, 6, "stop"), ({"ignore_eos": True}, 10, "length")],
)
def test_end_of_text(tiny_llm, options, length, reason):
    output = completion(tiny_llm, prompt(4), greedy(logit_bias=FORCE_EOS, max_tokens=10, **options))
    assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (
        length,
        reason,
        None,
    )


def test_a_stop_id_stays_in_the_ids_and_out_of_the_text(tiny_llm):
    [letter] = tiny_llm.get_tokenizer().encode("z", add_special_tokens=False)
    options = {"logit_bias": {letter: 100}, "stop_token_ids": [letter], "ignore_eos": True}
    output = completion(tiny_llm, prompt(4), greedy(**options))
    assert (output.token_ids, output.text, output.stop_reason) == ([letter], "", letter)
    kept = completion(tiny_llm, prompt(4), greedy(include_stop_str_in_output=True, **options))
    assert kept.text == "z"


def test_a_stop_string_ends_the_request_at_its_token(tiny_llm):
    [letter] = tiny_llm.get_tokenizer().encode("z", add_special_tokens=False)
    options = {"logit_bias": {letter: 100}, "stop": "zzz", "logprobs": 0}
    output = completion(tiny_llm, prompt(4), greedy(**options))
    assert (output.text, output.stop_reason, len(output.logprobs)) == ("", "zzz", 3)
    late = completion(tiny_llm, prompt(4), greedy(min_tokens=5, **options))
    assert (late.text, len(late.token_ids)) == ("zzz", 6)


def test_logprobs_are_untouched_by_options(tiny_llm):
    [plain] = completion(tiny_llm, prompt(9), greedy(max_tokens=1, logprobs=3)).logprobs
    params = SamplingParams(max_tokens=1, logprobs=3, top_k=1, logit_bias={77: 100}, temperature=2)
    [forced] = completion(tiny_llm, prompt(9), params).logprobs
    assert next(iter(forced)) == 77
    assert forced.pop(77).rank > 3
    assert forced == plain


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(tiny_llm):
    first = completion(tiny_llm, prompt(60), SamplingParams(seed=0, max_tokens=90, logprobs=0))
    whole = {"prompt_token_ids": prompt(60)["prompt_token_ids"] + first.token_ids}
    [scored] = generate(tiny_llm, whole, greedy(max_tokens=0, prompt_logprobs=0, n=2))
    assert [sample.token_ids for sample in scored.outputs] == [[], []]
    assert len(scored.prompt_logprobs) == 150 and scored.prompt_logprobs[0] is None
    for token, ours, theirs in zip(
        first.token_ids, scored.prompt_logprobs[60:], first.logprobs, strict=True
    ):
        assert ours[token].logprob == pytest.approx(theirs[token].logprob, abs=1e-4)


def test_more_adjusted_requests_than_a_group_are_each_as_alone(tiny_folder):
    cpu_kernels()
    options = [{"frequency_penalty": 2}, {}, {"logit_bias": {9: 3}, "top_p": 0.8}]
    params = [SamplingParams(seed=n, max_tokens=5, logprobs=1, **options[n % 3]) for n in range(60)]
    sizes = {"max_num_batched_tokens": 64, "max_num_seqs": 64, "num_gpu_blocks_override": 64}
    with LLM(tiny_folder, logprobs_mode="processed_logprobs", **sizes) as llm:
        together = generate(llm, [prompt(1, n) for n in range(60)], params)
        alone = [completion(llm, prompt(1, n), params[n]) for n in range(60)]
    assert [output.outputs[0] for output in together] == alone
