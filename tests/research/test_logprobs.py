import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.engine.helpers import generate, prompt
from tests.engine.test_families import cases_of
from tests.reference import TINY_CASES
from tests.research.conftest import SIZES
from tests.tiny_families import FAMILIES
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model

FLOAT32 = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 1}


def logprobs_of(sample):
    return [
        top[token].logprob for top, token in zip(sample.logprobs, sample.token_ids, strict=True)
    ]


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "gemma3"])
def test_token_logprobs_of_a_padded_batch_match_transformers(tmp_path, name):
    short, long = cases = cases_of(name)
    ids = np.array([short.prompt_token_ids + [-100] * 70, long.prompt_token_ids])
    with LLM(write_tiny_model(tmp_path, **FAMILIES[name]), load_format="dummy") as llm:
        found = jax.jit(llm.token_logprobs)(tiny_tensors(CONFIG | FAMILIES[name]), ids)
    assert found.shape == (2, 89) and np.isfinite(found).all()
    for row, case in zip(np.asarray(found), cases, strict=True):
        expected = case.prompt_logprobs
        np.testing.assert_allclose(row[: len(expected)], expected, rtol=0, atol=1e-3)


def test_the_gradient_predicts_a_small_step_through_experts(tmp_path):
    with LLM(write_tiny_model(tmp_path, **FAMILIES["qwen3_moe"]), dtype="float32") as llm:
        params, ids = llm.params, np.array([prompt(12)["prompt_token_ids"]])
        function = jax.jit(jax.value_and_grad(lambda p: llm.token_logprobs(p, ids).sum()))
    value, gradients = function(params)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(gradients))
    size = 0.05 / sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradients))
    moved = jax.tree.map(lambda p, g: np.asarray(p) + size * np.asarray(g), params, gradients)
    assert function(moved)[0] - value == pytest.approx(0.05, rel=0.05)


def test_a_rollout_with_no_tokenizer_matches_the_trainer(tiny_folder):
    opening = np.array([prompt(9)["prompt_token_ids"]])
    sampling = SamplingParams(max_tokens=20, ignore_eos=True, hidden_states=True, prompt_logprobs=0)
    with LLM(tiny_folder, skip_tokenizer_init=True, **FLOAT32) as llm:
        (output,), params = generate(llm, opening, sampling), llm.params
    (sample,) = output.outputs
    ids = jnp.array([output.prompt_token_ids + sample.token_ids])
    expected = llm.token_logprobs(params, ids)[0]
    np.testing.assert_allclose(logprobs_of(sample), expected[8:], rtol=0, atol=1e-3)
    states = np.concatenate([output.prompt_hidden_states, sample.hidden_states])
    from_states = jax.nn.log_softmax(states @ params["head"].T)[np.arange(28), ids[0, 1:]]
    np.testing.assert_allclose(from_states, expected, rtol=0, atol=1e-3)
    assert sample.text == ""


def test_hidden_states_are_the_same_in_a_batch_and_with_drafts(llm, tiny_folder):
    prompts = [prompt(30, 0), prompt(5, 1), prompt(11, 2)]
    options = {"max_tokens": 12, "allowed_token_ids": [7, 8], "seed": 0, "prompt_logprobs": 0}
    params = [SamplingParams(hidden_states=index != 1, **options) for index in range(3)]
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with LLM(tiny_folder, speculative_config=ngram | {"adaptive": False}, **SIZES) as drafting:
        together = generate(drafting, prompts, params)
    assert together[1].outputs[0].hidden_states is None
    for index in (0, 2):
        (alone,), other = generate(llm, prompts[index], params[index]), together[index]
        assert alone.outputs[0].hidden_states.shape == (12, 128)
        np.testing.assert_array_equal(alone.prompt_hidden_states, other.prompt_hidden_states)
        np.testing.assert_array_equal(
            alone.outputs[0].hidden_states, other.outputs[0].hidden_states
        )


def test_processed_logprobs_are_of_the_distribution_that_was_sampled(llm, tiny_folder):
    def first_position(engine, **options):
        params = SamplingParams(max_tokens=1, logprobs=5, seed=0, **options)
        top = generate(engine, prompt(9), params)[0].outputs[0].logprobs[0]
        return {token: entry.logprob for token, entry in top.items()}

    raw = first_position(llm, temperature=0)
    best, second, third, *_ = raw
    with LLM(tiny_folder, logprobs_mode="processed_logprobs", **SIZES) as other:
        assert first_position(other, temperature=0) == raw
        found = first_position(other, temperature=2, top_k=2, logit_bias={best: -50})
    expected = jax.nn.log_softmax(np.array([raw[second], raw[third]]) / 2)
    np.testing.assert_allclose([found.pop(second), found.pop(third)], expected, atol=1e-5)
    assert set(found.values()) == {-np.inf}


def test_score_takes_its_contexts_from_the_cache(llm):
    ids, computed = TINY_CASES["length_90"].prompt_token_ids, []
    whole = llm.score([ids[:1]], [ids[1:]], use_tqdm=False)[0]
    np.testing.assert_allclose(whole, TINY_CASES["length_90"].prompt_logprobs, atol=0.15)
    llm._core.loop.observer = lambda stats: computed.append(stats.step_tokens)
    found = llm.score(ids[:81], [ids[81:], ids[81:83], []], use_tqdm=False)
    assert (found, sum(computed)) == ([whole[80:], whole[80:82], []], 10 + 3 + 1)


def test_score_puts_no_bos_before_a_continuation(llm):
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("the"), tokenizer.encode(" end", add_special_tokens=False)
    assert llm.score("the", " end") == llm.score(*ids)
    for arguments, field in (
        ((["a", "b"], ["c"] * 3), "contexts"),
        (("a", [[999]]), "continuations"),
    ):
        with pytest.raises(ValueError, match=f"^{field}"):
            llm.score(*arguments)
