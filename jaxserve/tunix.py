"""Rollouts for Tunix's learners. It needs the `tunix` extra, and docs/tunix.md is its manual."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.qwen2.model import Qwen2
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxserve.engine.llm import LLM
from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import SamplingParams

_NAMES = {
    r"embedder\.input_embedding": "model.embed_tokens.weight",
    r"final_norm\.w": "model.norm.weight",
    r"lm_head\.w": "lm_head.weight",
    r"(layers\.\d+\.\w+_layernorm)\.w": r"model.\1.weight",
    r"(layers\.\d+\.mlp\.\w+_proj)\.kernel": r"model.\1.weight",
    r"(layers\.\d+)\.attn\.(\w+)\.w": r"model.\1.self_attn.\2.weight",
    r"(layers\.\d+)\.attn\.(\w)_bias": r"model.\1.self_attn.\2_proj.bias",
}


class TunixRollout(BaseRollout):
    """Give `functools.partial(TunixRollout, llm)` as a `ClusterConfig`'s `rollout_engine`.

    Args:
        llm: an engine for the actor's model. Its weights are replaced with the actor's.
        pad_id: a token that no prompt holds, if the tokenizer's own padding won't do.
    """

    def __init__(
        self,
        llm: LLM,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        pad_id: int | None = None,
        **unused: Any,
    ) -> None:
        self._llm, self._num_batches = llm, 0
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._pad_id = self._tokenizer.pad_id() if pad_id is None else pad_id
        for path, own in nnx.to_flat_state(nnx.state(rollout_actor, nnx.Param)):
            _hub_name(path)
            _check_not_offloaded(own.get_value())
        _check_rope(llm, rollout_actor)
        # Read on first use, since Tunix restores a checkpoint into it after this.
        self._unread_actor: nnx.Module | None = rollout_actor

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **unused: Any
    ) -> RolloutOutput:
        self._read_actor()
        config = rollout_config
        prompt_ids = [self._encode(prompt, config.max_prompt_length) for prompt in prompts]
        needed = max(map(len, prompt_ids), default=0) + config.max_tokens_to_generate
        if needed > (window := self._llm.llm_engine.model_config.max_model_len):
            problem = f"needs a max_model_len of {needed} with these prompts, not {window}"
            raise RequestError("max_tokens_to_generate", problem)
        params = [
            SamplingParams(
                max_tokens=config.max_tokens_to_generate,
                temperature=config.temperature,
                top_p=config.top_p or 1.0,
                top_k=config.top_k or 0,
                seed=seed,
                # Tunix would mask a drawn padding token out of what follows it.
                stop_token_ids=[*(config.eos_tokens or [self.eos_id()]), self._pad_id],
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
            )
            for seed in self._seeds(config.seed, len(prompts))
        ]
        samples = [own.outputs[0] for own in self._llm.generate(prompt_ids, params, use_tqdm=False)]
        texts, logprobs = [], []
        for sample in samples:
            if sample.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"a rollout failed: {sample.stop_reason}")
            ids = sample.token_ids
            texts.append(
                self._tokenizer.decode(ids[:-1] if sample.finish_reason == "stop" else ids)
            )
            logprobs.append([next(iter(top.values())).logprob for top in sample.logprobs or ()])
        replies = [sample.token_ids for sample in samples]
        reversed_prompts = [ids[::-1] for ids in prompt_ids]
        left_padded = _padded(reversed_prompts, config.max_prompt_length, self._pad_id)[:, ::-1]
        return RolloutOutput(
            text=texts,
            logits=None,
            tokens=jnp.asarray(_padded(replies, config.max_tokens_to_generate, self._pad_id)),
            left_padded_prompt_tokens=jnp.asarray(left_padded),
            logprobs=logprobs,
        )

    def get_per_token_logps(
        self, prompt_tokens: Any, completion_tokens: Any, completion_mask: Any = None
    ) -> jax.Array:
        """At a temperature of 1, as Tunix's own are. Padding gets 0."""
        self._read_actor()
        prompts, replies = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        is_real = replies != self._pad_id
        if completion_mask is not None:
            is_real &= np.asarray(completion_mask, bool)
        rows, logprobs = np.flatnonzero(is_real.any(axis=1)), np.zeros(replies.shape, np.float32)
        if rows.size:
            contexts = [prompts[row][prompts[row] != self._pad_id].tolist() for row in rows]
            endings = [replies[row][is_real[row]].tolist() for row in rows]
            logprobs[is_real] = np.concatenate(self._llm.score(contexts, endings, use_tqdm=False))
        return jnp.asarray(logprobs)

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        flat = nnx.to_flat_state(params)
        self._llm.update_weights(dict(_hub_tensor(path, own[...]) for path, own in flat))
        self._unread_actor = None

    def pad_id(self) -> int:
        return self._pad_id

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, Tunix would take the weights for shared, and never send them."""

    def _read_actor(self) -> None:
        if self._unread_actor is not None:
            self.update_params(nnx.state(self._unread_actor, nnx.Param))

    def _encode(self, prompt: str, max_length: int) -> list[int]:
        ids, bos = list(self._tokenizer.encode(prompt)), self._tokenizer.bos_id()
        ids = [bos, *ids] if bos and ids[:1] != [bos] else ids
        if len(ids) > max_length:
            problem = f"has one of {len(ids)} tokens, and max_prompt_length is {max_length}"
            raise RequestError("prompts", problem)
        if self._pad_id in ids:
            problem = f"has one with token {self._pad_id}, which Tunix would mask as padding"
            raise RequestError("prompts", f"{problem}: give TunixRollout another pad_id")
        return ids

    def _seeds(self, seed: Any, count: int) -> Sequence[int | None]:
        """A group repeats its prompt, and every batch has the same seed: each draw must differ."""
        if seed is None:
            return [None] * count
        is_key = isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        words = np.ravel(jax.random.key_data(seed) if is_key else seed).astype(np.uint64).tolist()
        self._num_batches += 1
        return (
            np.random.default_rng([self._num_batches, *words]).integers(2**63, size=count).tolist()
        )


def _check_not_offloaded(array: Any) -> None:
    """Tunix doesn't show a rollout its `ClusterConfig`, but has offloaded the actor by now."""
    if isinstance(array, jax.Array) and array.sharding.memory_kind == "pinned_host":
        raise RequestError("offload_to_cpu", "must be off: Tunix can't offload the engine")


def _check_rope(llm: LLM, actor: Any) -> None:
    """Tunix never scales it, and only its Qwen2 reads theta from its config."""
    theta = actor.config.rope_theta if isinstance(actor, Qwen2) else 1_000_000
    if llm._spec.rope.theta != theta or llm._spec.rope.scaling:
        overrides = {"rope_theta": theta, "rope_scaling": None}
        raise RequestError(
            "llm", f"has another RoPE than the actor: give it hf_overrides={overrides}"
        )


def _padded(rows: list[list[int]], width: int, pad_id: int) -> np.ndarray:
    return np.array([row + [pad_id] * (width - len(row)) for row in rows], np.int32)


def _hub_name(path: tuple) -> str:
    name = ".".join(map(str, path))
    for pattern, template in _NAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(template)
    known = "only Tunix's Llama 3, Qwen2 and dense Qwen3 are implemented, with no LoRA"
    raise RequestError("actor", f"holds {name}: {known}")


def _hub_tensor(path: tuple, array: jax.Array) -> tuple[str, jax.Array]:
    """Tunix has a matrix's inputs first, and an axis for the heads."""
    name = _hub_name(path)
    if name.endswith("o_proj.weight"):
        return name, array.reshape(-1, array.shape[-1]).T
    if name.endswith(("_proj.weight", "lm_head.weight")):
        return name, array.reshape(len(array), -1).T
    return name, array
