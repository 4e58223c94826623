"""Recurrent layers through the engine: resuming, rows, drafts, and checkpoints' own heads."""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, SamplingParams
from jaxserve.errors import StartupError
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import run_block
from jaxserve.layers.dense_attention import DenseAttend
from jaxserve.layers.recurrence import DenseRecur
from jaxserve.layers.residual import Residual
from jaxserve.ops.xla import XlaDense
from jaxserve.weights.params import flatten
from tests.engine.helpers import completion, generate, greedy, on_engine, prompt
from tests.narrowed_families import write_family
from tests.needs import slow
from tests.ops.backends import cpu_kernels
from tests.tiny_model import random_tensor

SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "max_model_len": 256}
# As Qwen's: it opens a thought for the reply, and drops those of earlier turns.
TEMPLATE = (
    "{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content.split('</think>')[-1] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5", tokenizer=True)


@pytest.fixture(scope="module")
def llm(folder):
    cpu_kernels()
    with LLM(folder, **SIZES) as llm:
        yield llm


def afresh(llm, ids, params):
    assert llm.reset_prefix_cache()
    return completion(llm, {"prompt_token_ids": ids}, params)


def test_a_chat_whose_template_drops_thoughts_resumes_near_the_last_replys_opening(llm):
    messages, params = [], greedy(max_tokens=20, logprobs=0)
    before, hits = [], []
    for question in ("Why is the sky blue? " * 4, "And the sea?", "And at night?"):
        messages.append({"role": "user", "content": question})
        [output] = llm.chat(messages, params, chat_template=TEMPLATE, use_tqdm=False)
        ids, [reply] = output.prompt_token_ids, output.outputs
        same = next((n for n, token in enumerate(before) if ids[n] != token), 0)
        assert 0 <= same - output.num_cached_tokens <= 32
        hits.append(output.num_cached_tokens)
        messages.append({"role": "assistant", "content": f"{reply.text}</think>Light scatters."})
        before = ids + reply.token_ids
    assert 0 == hits[0] < hits[1] < hits[2]
    assert afresh(llm, ids, params) == reply


def test_a_text_resumes_from_its_own_reply_and_never_across_a_salt(llm):
    ids, params = prompt(21)["prompt_token_ids"], greedy(max_tokens=50, logprobs=0)
    ids += afresh(llm, ids, params).token_ids
    [salted] = generate(llm, [{"prompt_token_ids": ids, "cache_salt": "x"}], greedy(max_tokens=1))
    [resumed] = generate(llm, [{"prompt_token_ids": ids}], params)
    assert (salted.num_cached_tokens, resumed.num_cached_tokens) == (0, 64)
    assert afresh(llm, ids, params) == resumed.outputs[0]


def test_a_row_is_clean_after_an_abort_even_if_it_held_nan(llm):
    ids, params = prompt(30)["prompt_token_ids"], greedy(max_tokens=5, logprobs=0)
    expected = afresh(llm, ids, params)

    def abandon(engine):
        request = llm._inputs.request(prompt(60, seed=1), greedy(max_tokens=99), "")
        engine.add(request)
        for _ in range(12):
            engine.step()
        engine.abort(request.key)
        executor = engine.runner.executor
        spoilt = jax.tree.map(lambda array: array * np.nan, executor.state.states)
        executor.state = executor.state._replace(states=spoilt)

    on_engine(llm, abandon)
    assert afresh(llm, ids, params) == expected


def test_no_snapshot_outlives_a_sleep_or_the_weights(llm):
    ids, params = prompt(70, seed=2), greedy(max_tokens=3, logprobs=0)
    [first] = generate(llm, [ids], params)
    for change in (lambda: (llm.sleep(1), llm.wake_up()), lambda: llm.update_weights(llm.params)):
        assert generate(llm, [ids], params)[0].num_cached_tokens == 48
        change()
        [again] = generate(llm, [ids], params)
        assert again.num_cached_tokens == 0
        assert again.outputs[0].logprobs == first.outputs[0].logprobs


@pytest.mark.slow
def test_the_gradient_agrees_with_a_finite_difference(llm):
    params = jax.tree.map(lambda array: np.asarray(array, np.float32), llm.params)
    ids = np.array([prompt(45)["prompt_token_ids"]])

    def loss(log_rate):
        first = params["layers"][0] | {"log_rate": log_rate}
        return llm.token_logprobs(params | {"layers": [first, *params["layers"][1:]]}, ids).sum()

    start = params["layers"][0]["log_rate"]
    slope = (loss(start + 0.02) - loss(start - 0.02)) / 0.04
    np.testing.assert_allclose(jax.grad(loss)(start).sum(), slope, rtol=0.03)


def test_a_recurrent_draft_model_is_refused_by_name(folder):
    with pytest.raises(StartupError, match="draft model with recurrent layers"):
        drafter = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 1}
        LLM(folder, speculative_config=drafter)


QWEN_HEAD = "mtp.", "layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
HEADS = {
    "qwen3_5": ("qwen3_5_mtp", 2, QWEN_HEAD),
    "qwen3_next": ("qwen3_next_mtp", 2, QWEN_HEAD),
    "glm4_moe": (
        "mtp",
        1,
        ("model.layers.2.", "", ("enorm", "hnorm", "shared_head.norm", "eh_proj")),
    ),
}


def write_with_head(folder, name):
    """The head's block is a copy of the target's last."""
    _, layer, (prefix, block_prefix, (*norms, mix)) = HEADS[name]
    tensors = load_file(path := write_family(folder, name) / "model.safetensors")
    for key in [key for key in tensors if f".layers.{layer}." in key]:
        tensors[re.sub(rf".*\.layers\.{layer}\.", prefix + block_prefix, key)] = tensors[key]
    for norm in norms:
        tensors[f"{prefix}{norm}.weight"] = random_tensor(norm, (128,), 1) - (name != "glm4_moe")
    tensors[f"{prefix}{mix}.weight"] = random_tensor(mix, (128, 256), 1)
    save_file(tensors, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return tensors


@pytest.mark.parametrize("name", ["qwen3_5", slow("qwen3_next"), slow("glm4_moe")])
def test_a_checkpoints_own_head_drafts_as_its_paper_says_and_changes_no_output(tmp_path, name):
    tensors, (method, layer, (prefix, _, modules)) = write_with_head(tmp_path, name), HEADS[name]
    sampled = SamplingParams(seed=1, temperature=9, max_tokens=30, ignore_eos=True)
    setting = {"method": method, "num_speculative_tokens": 1, "adaptive": False}
    settings = SIZES | {"dtype": "float32", "max_num_batched_tokens": 4, "async_scheduling": False}
    with LLM(tmp_path, speculative_config=setting, **settings) as llm:
        engine, drafts, outcomes = llm._core.engine, {}, []
        observe, spec, flat = engine.speculator.drafter.observe, llm._spec, flatten(llm.params)

        def noting(plan):
            if plan.chunks[0].drafts:
                drafts[plan.chunks[0].start] = int(
                    engine.runner.executor.state.activations.token_ids[1]
                )
            observe(plan)

        with mock.patch.object(engine.speculator.drafter, "observe", noting):
            reply = completion(llm, prompt(9), greedy(max_tokens=8, ignore_eos=True))
        llm._core.loop.observer = lambda stats: outcomes.extend(stats.draft_outcomes)
        drafted = completion(llm, prompt(9), sampled)
        with mock.patch.object(engine.speculator.drafter, "has_guess", lambda _: False):
            assert completion(llm, prompt(9), sampled) == drafted
    assert {accepted for _, accepted in outcomes} == {0, 1}

    # The same with no engine: position i mixes token i + 1, and then the target's normed state.
    ids, decoder = (
        np.array(prompt(9)["prompt_token_ids"] + reply.token_ids),
        spec.load(XlaDense(), flat.get),
    )
    positions, live = jnp.arange(len(ids) - 1)[None], jnp.int32(len(ids) - 1)
    context = ForwardContext(
        DenseAttend(positions), positions[0], live, recur=DenseRecur(positions)
    )
    *scales, mix = (tensors[f"{prefix}{module}.weight"] for module in modules)

    def normed(x, index):
        return (
            x
            / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5)
            * (scales[index] + (name != "glm4_moe"))
        )

    state = decoder.ends.norm(decoder(ids[:-1], [None] * spec.num_layers, context).hidden, live)
    embedded = decoder.ends.embed(ids[1:]).at[0].multiply(name != "glm4_moe")
    mixed = jnp.hstack([normed(embedded, 0), normed(state, 1)]) @ mix.T
    output, _ = run_block(decoder.blocks[layer], Residual(mixed), None, context)
    guesses = decoder.ends.logits(normed(output.total(), 2), live).argmax(axis=1)
    assert len(drafts) > 3 and drafts == {start: guesses[start - 1] for start in drafts}
