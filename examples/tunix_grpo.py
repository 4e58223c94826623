"""Tunix's GRPO, with jaxserve's rollouts. It rewards replies that hold digits."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from huggingface_hub import snapshot_download
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxserve import LLM
from jaxserve.tunix import TunixRollout


def load_actor(folder: str, mesh: jax.sharding.Mesh) -> llama.Llama3:
    given = json.loads(Path(folder, "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=given["num_hidden_layers"],
        vocab_size=given["vocab_size"],
        embed_dim=given["hidden_size"],
        hidden_dim=given["intermediate_size"],
        num_heads=given["num_attention_heads"],
        head_dim=given.get("head_dim", given["hidden_size"] // given["num_attention_heads"]),
        num_kv_heads=given["num_key_value_heads"],
        rope_theta=given["rope_theta"],
        norm_eps=given["rms_norm_eps"],
        weight_tying=given["tie_word_embeddings"],
    )
    return create_model_from_safe_tensors(folder, config, mesh, np.float32)


def digits(prompts: list[str], completions: list[str], **unused: Any) -> list[float]:
    rewards = [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]
    print(f"reward {np.mean(rewards):.3f}")
    return rewards


def make_cluster(llm: LLM, folder: str, steps: int) -> RLCluster:
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    config = ClusterConfig(
        role_to_mesh=dict.fromkeys((Role.ACTOR, Role.REFERENCE, Role.ROLLOUT), mesh),
        rollout_engine=partial(TunixRollout, llm, pad_id=0),
        rollout_config=RolloutConfig(max_prompt_length=16, max_tokens_to_generate=8, seed=0),
        training_config=RLTrainingConfig(
            actor_optimizer=optax.adam(1e-5), max_steps=steps, eval_every_n_steps=steps
        ),
    )
    actor = load_actor(folder, mesh)
    return RLCluster(actor=actor, tokenizer=llm.get_tokenizer(), cluster_config=config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    flags = parser.parse_args()
    folder = flags.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    rope = {"rope_theta": 1_000_000, "rope_scaling": None}  # What Tunix's Llama computes.
    sizes: dict[str, Any] = {"max_model_len": 32, "max_num_seqs": 8, "gpu_memory_utilization": 0.2}
    with LLM(folder, hf_overrides=rope, **sizes) as llm:
        config = GRPOConfig(num_generations=4, beta=0.0)
        learner = GRPOLearner(make_cluster(llm, folder, flags.steps), config, digits)
        learner.train([{"prompts": np.array(["The answer is", "It happened in"])}] * flags.steps)


if __name__ == "__main__":
    main()
