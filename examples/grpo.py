"""GRPO with the engine and the trainer in one process. It needs the `train` extra.

The task is to name the larger of two digits, before any other number.
"""

import argparse
import random
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from jaxserve import LLM, RequestOutput, SamplingParams

PROMPTS, SAMPLES, MAX_TOKENS = 4, 8, 4
# A small KV pool leaves the rest of the memory to the trainer.
SIZES: dict[str, Any] = {
    "max_model_len": 64,
    "max_num_seqs": PROMPTS * SAMPLES,
    "num_gpu_blocks_override": 128,
}


def make_problem(rng: random.Random) -> tuple[str, str]:
    a, b = rng.sample(range(10), 2)
    return f"Of {a} and {b}, the larger is", str(max(a, b))


def reward(text: str, answer: str) -> float:
    found = re.search(r"(\d+)", text)
    return float(found is not None and found[1] == answer)


def make_batch(outputs: list[RequestOutput], rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, and for each next token its sample's advantage over its group, or else 0."""
    advantages = rewards - rewards.mean(axis=1, keepdims=True)
    advantages /= rewards.std(axis=1, keepdims=True) + 1e-6
    length = max(len(output.prompt_token_ids) for output in outputs) + MAX_TOKENS
    ids, weights = np.zeros((rewards.size, length), np.int32), np.zeros((rewards.size, length))
    samples = [(output.prompt_token_ids, s.token_ids) for output in outputs for s in output.outputs]
    for row, (prompt, reply) in enumerate(samples):
        end = len(prompt) + len(reply)
        ids[row, :end], weights[row, len(prompt) : end] = prompt + reply, advantages.flat[row]
    return ids, weights[:, 1:]


def train(llm: LLM, steps: int, seed: int) -> list[float]:
    params = jax.tree.map(lambda array: array.astype(jnp.float32), llm.params)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-5))
    state = jax.jit(optimizer.init)(params)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, ids: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
        # Each batch is used once, so GRPO's clipped ratio is 1, and this is its gradient.
        gradients = jax.grad(lambda p: -(weights * llm.token_logprobs(p, ids)).mean())(params)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, changes), state

    rng, history = random.Random(seed), []
    for step in range(steps):
        prompts, answers = zip(*(make_problem(rng) for _ in range(PROMPTS)), strict=True)
        sampling = SamplingParams(n=SAMPLES, max_tokens=MAX_TOKENS)
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        groups = zip(outputs, answers, strict=True)
        rewards = np.array(
            [[reward(s.text, answer) for s in out.outputs] for out, answer in groups]
        )
        params, state = update(params, state, *make_batch(outputs, rewards))
        llm.update_weights(params)
        history.append(float(rewards.mean()))
        print(f"step {step}: reward {history[-1]:.2f}", flush=True)
    return history


def plot(history: list[float], path: str) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(history, marker=".")
    axes.set(xlabel="Update", ylabel=f"Mean reward of {PROMPTS * SAMPLES} samples", ylim=(0, 1.03))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="grpo.png")
    flags = parser.parse_args()
    with LLM(flags.model, seed=flags.seed, **SIZES) as llm:
        llm.warm_up()
        plot(train(llm, flags.steps, flags.seed), flags.plot)


if __name__ == "__main__":
    main()
