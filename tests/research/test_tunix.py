"""Tunix's own learner and models, with the engine's rollouts. CI runs it where Tunix is."""

import runpy
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from jaxserve import LLM
from tests.needs import give_up
from tests.research.conftest import SIZES
from tests.tiny_model import write_tiny_model

pytestmark = pytest.mark.tunix

EXAMPLE = str(Path(__file__).parents[2] / "examples/tunix_grpo.py")
PROMPTS = ["Hi", "Hi", "Once upon a time"]


@pytest.fixture(scope="module")
def example():
    if not find_spec("tunix"):
        give_up("it needs the tunix extra")
    return SimpleNamespace(**runpy.run_path(EXAMPLE))


@pytest.fixture(scope="module")
def folder(tiny_folder):
    return str(tiny_folder)


@pytest.fixture(scope="module")
def engine(example, folder):
    rope = {"rope_theta": 1_000_000, "rope_scaling": None}
    with LLM(folder, dtype="float32", hf_overrides=rope, **SIZES) as llm:
        yield llm


def check_logprobs(rollout, actor, config):
    """Of a new batch, which it returns: those drawn and those scored are Tunix's."""
    from tunix.rl.common import compute_per_token_logps

    batch = rollout.generate(PROMPTS, config)
    tokens = batch.left_padded_prompt_tokens, batch.tokens
    is_real = np.asarray(batch.tokens != rollout.pad_id())
    expected = compute_per_token_logps(actor, *tokens, rollout.pad_id(), rollout.eos_id())
    scored = rollout.get_per_token_logps(*tokens)
    np.testing.assert_allclose(scored, np.where(is_real, expected, 0), atol=1e-3)
    np.testing.assert_allclose(np.concatenate(batch.logprobs), expected[is_real], atol=1e-3)
    return batch


def test_the_learners_updates_reach_the_engine(example, folder, engine):
    cluster = example.make_cluster(engine, folder, steps=2)
    rollout, config = cluster.rollout, cluster.cluster_config.rollout_config
    first = check_logprobs(rollout, cluster.actor_trainer.model, config)
    assert first.text[0] != first.text[1]
    tokens, version = (first.left_padded_prompt_tokens, first.tokens), engine.weight_version
    before = rollout.get_per_token_logps(*tokens)

    def length(prompts, completions, **unused):
        return [float(len(text)) for text in completions]

    grpo = example.GRPOConfig(num_generations=4, num_iterations=2, beta=0.0)
    example.GRPOLearner(cluster, grpo, length).train([{"prompts": np.array(PROMPTS[1:])}])
    assert engine.weight_version == version + 1
    assert np.abs(rollout.get_per_token_logps(*tokens) - before).max() > 0.01
    assert check_logprobs(rollout, cluster.actor_trainer.model, config).text != first.text


def test_a_reply_is_padded_after_its_end(example, folder, engine):
    cluster = example.make_cluster(engine, folder, steps=1)
    config = replace(cluster.cluster_config.rollout_config, temperature=0, seed=jax.random.key(1))
    ids = cluster.rollout.generate(PROMPTS, config).tokens[0].tolist()
    config = replace(config, eos_tokens=[ids[2]])
    batch = check_logprobs(cluster.rollout, cluster.actor_trainer.model, config)
    assert batch.tokens[0].tolist() == ids[:3] + [0] * 5
    assert batch.text[0] == engine.get_tokenizer().decode(ids[:2])
    for prompt, cause in (("Hi " * 20, "max_prompt_length is 16"), ("<|im_start|>", "pad_id")):
        with pytest.raises(ValueError, match=cause):
            cluster.rollout.generate([prompt], config)
    too_long = replace(config, max_tokens_to_generate=engine._inputs.max_model_len)
    with pytest.raises(ValueError, match="needs a max_model_len of"):
        cluster.rollout.generate(PROMPTS, too_long)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_qwen_actor_is_read(example, tmp_path, family):
    sizes = {"num_layers": 2, "vocab_size": 512, "embed_dim": 128, "hidden_dim": 256}
    sizes |= {"num_heads": 4, "head_dim": 64, "num_kv_heads": 2, "norm_eps": 1e-5}
    config = import_module(f"tunix.models.{family}.model").ModelConfig(rope_theta=10**6, **sizes)
    names = {"model_type": family, "architectures": [f"{family.title()}ForCausalLM"]}
    write_tiny_model(tmp_path, tokenizer=True, rope_scaling=None, rope_theta=10**6, **names)
    load = import_module(f"tunix.models.{family}.params").create_model_from_safe_tensors
    actor = load(str(tmp_path), config)
    with LLM(tmp_path, dtype="float32", load_format="dummy", **SIZES) as llm:
        make = {"rollout_actor": actor, "tokenizer": llm.get_tokenizer(), "pad_id": 0}
        sampling = example.RolloutConfig(max_prompt_length=16, max_tokens_to_generate=4, seed=0)
        check_logprobs(example.TunixRollout(llm, **make), actor, sampling)
        actor.layers[0].attn.q_proj.w_lora_a = nnx.LoRAParam(np.zeros((128, 2)))
        with pytest.raises(ValueError, match="w_lora_a"):
            example.TunixRollout(llm, **make)


def test_the_example_runs(example, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tunix_grpo", "--model", folder, "--steps", "2"])
    example.main()
    assert capsys.readouterr().out.count("reward ") == 2


def test_an_engine_with_another_rope_is_refused(example, folder, llm):
    with pytest.raises(ValueError, match="hf_overrides"):
        example.make_cluster(llm, folder, steps=1)


def test_offloading_is_refused(example, folder, engine):
    config = replace(example.make_cluster(engine, folder, 1).cluster_config, offload_to_cpu=True)
    actor = example.load_actor(folder, config.role_to_mesh[example.Role.ACTOR])
    with pytest.raises(ValueError, match="offload_to_cpu must be off"):
        example.RLCluster(actor=actor, tokenizer=engine.get_tokenizer(), cluster_config=config)
