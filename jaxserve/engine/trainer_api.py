"""The half of `LLM` that a trainer uses. docs/research.md is its manual."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import jax
from jax import Array
from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.engine import messages, trainer_forward
from jaxserve.engine.base_llm import BaseLLM, outside_callers_mesh
from jaxserve.errors import RequestError
from jaxserve.models.spec import ModelSpec
from jaxserve.requests.hooks import Hooks
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.pooling import wrong_task
from jaxserve.utils.checks import brief
from jaxserve.weights.new_folder import new_folder
from jaxserve.weights.params import Params, as_tensors, check_params
from jaxserve.weights.saving import save_model


class TrainerAPI(BaseLLM):
    def __init__(
        self,
        config: EngineConfig,
        favours_latency: bool,
        mesh: Mesh | None,
        hooks: Hooks | None = None,
    ) -> None:
        super().__init__(config, favours_latency, mesh, hooks)
        if self._inputs.info.pooling:
            return
        self._source = self._core.started.source
        # Held from now, since a trainer may delete its first checkpoint.
        self._spares = self._source.spare_tensors(self._spec)

    @property
    def _spec(self) -> ModelSpec:
        if offer := self._inputs.info.pooling:
            raise wrong_task(offer, "be trained")
        return self._core.engine.runner.model.spec

    @property
    def params(self) -> Params:
        """A new copy of the weights, in the engine's type, as a tree of plain arrays."""
        params = self._client.call(messages.ReadWeights(to_host=False))
        if self._callers_mesh is None:
            return params
        with outside_callers_mesh():
            return jax.tree.map(self._callers_mesh.adopt, params)

    @property
    def weight_version(self) -> int:
        """0 at first, and one more after each `update_weights`."""
        return self._client.call(messages.GetStatus()).weight_version

    @property
    def is_sleeping(self) -> bool:
        return self._client.call(messages.GetStatus()).sleep_level is not None

    def update_weights(self, params: Any, *, mode: Literal["wait", "keep"] = "wait") -> int:
        """Replaces the weights, in place and without compiling.

        Args:
            params: a tree like `params`, or arrays under Hugging Face's names.
            mode: with "wait", open requests first finish on the old weights. With "keep", they
                carry on with the new.

        Returns:
            The new `weight_version`.
        """
        if mode not in ("wait", "keep"):
            raise RequestError("mode", f'must be "wait" or "keep", not {brief(mode)}')
        self._refuse_if_quantised("params")
        flat = check_params(params, self._spec)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(flat)):
            raise RequestError("params", "holds tracers: call update_weights outside jax.jit")
        return self._client.call(messages.UpdateWeights(flat, waits=mode == "wait"))

    def update_adapter(self, name: str, params: Any, *, scale: float = 1.0) -> LoRARequest:
        """Makes or replaces a LoRA adapter.

        Args:
            name: what requests know it by.
            params: its `lora_A` and `lora_B` matrices.
            scale: it adds `scale * lora_B @ lora_A` to each of the model's.

        Returns:
            What to pass as `lora_request`.
        """
        if not (name and isinstance(name, str)):
            raise RequestError("name", f"must be a non-empty string, not {brief(name)}")
        with outside_callers_mesh():
            self._client.call(messages.UpdateAdapter(name, params, scale))
        return LoRARequest(name)

    def token_logprobs(
        self,
        params: Any,
        token_ids: Any,
        attention_mask: Any = None,
        temperature: float | Array = 1.0,
        adapter: Any = None,
        segment_ids: Any = None,
    ) -> Array:
        """The logprob of each next token. It is pure, so it can be jitted and differentiated.

        Args:
            params: as for `update_weights`.
            token_ids: `[batch, length]`. With no mask, any padding must be on the right.
            attention_mask: of that shape, with 0 for padding, which may be anywhere.
            temperature: what the logits are divided by.
            adapter: LoRA's factors, as for `update_adapter` with a scale of 1.
            segment_ids: of that shape. A new sequence starts wherever the id changes.

        Returns:
            float32 `[batch, length - 1]`, with 0 for padding and for a sequence's first token.
        """
        return trainer_forward.token_logprobs(
            self._spec, params, token_ids, attention_mask, temperature, adapter, segment_ids
        )

    def forward(
        self, params: Any, token_ids: Any, attention_mask: Any = None, layers: Iterable[int] = ()
    ) -> trainer_forward.Forward:
        """Every token's `logits`, and its `hidden_states`. It is pure, as `token_logprobs` is.

        Args:
            params: as for `token_logprobs`, and so are `token_ids` and `attention_mask`.
            layers: the states to give. As in transformers, number i enters layer i, and the last,
                which is also -1, has been through the final norm.
        """
        return trainer_forward.forward(self._spec, params, token_ids, attention_mask, layers)

    def sleep(self, level: Literal[0, 1, 2] = 0) -> None:
        """Frees the KV pool, once idle. Level 1 moves the weights to the host; 2 drops them."""
        if level not in (0, 1, 2):
            raise RequestError("level", f"must be 0, 1 or 2, not {brief(level)}")
        if level == 2:
            self._refuse_if_quantised("level")
        self._client.call(messages.Sleep(level))

    def _refuse_if_quantised(self, field: str) -> None:
        if self._spec.scheme:
            raise RequestError(
                field,
                "would replace the weights of a quantised checkpoint, whose rounding only its tool "
                "can repeat: load floats, with quantization int8, fp8 or int4",
            )

    def wake_up(self, tags: Iterable[Literal["weights", "kv_cache"]] | None = None) -> None:
        """Takes back what `sleep` freed. With `tags=["weights"]` it sleeps on, at level 0."""
        if not (wanted := set(tags or ())) <= {"weights", "kv_cache"}:
            raise RequestError("tags", f'may hold "weights" and "kv_cache", not {brief(tags)}')
        if self._client.call(messages.IsAsleep()):
            self._client.call(messages.WakeUp(only_weights=wanted == {"weights"}))

    def warm_up(self) -> None:
        """Compiles every step now, and not when its shape is first needed."""
        self._client.call(messages.CompileAll())

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Writes a new folder that `LLM` and `jaxserve serve` load. It appears all at once."""
        with new_folder(folder) as draft:
            params = self._client.call(messages.ReadWeights(to_host=True))
            tensors = as_tensors(params, replace(self._spec, scheme=None))
            save_model(draft, tensors, self._source, self._spares)
            if self._inputs.tokenizer:
                self._inputs.tokenizer.hugging_face.save_pretrained(draft)
