"""The half of `LLM` that a trainer uses. docs/research.md is its manual."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Literal, TypeVar

import jax
from jax import Array
from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.engine.adapter_library import NamedAdapter
from jaxserve.engine.array_adapters import AdapterMaker
from jaxserve.engine.client import EngineClient, outside_callers_mesh
from jaxserve.engine.core import Engine
from jaxserve.errors import RequestError
from jaxserve.models import dense
from jaxserve.models.new_folder import new_folder
from jaxserve.models.parameters import Params, as_tensors, check_params
from jaxserve.models.saving import save_model
from jaxserve.requests.lora import LoRARequest
from jaxserve.utils.checks import brief

T = TypeVar("T")


class TrainerClient(EngineClient):
    def __init__(self, config: EngineConfig, favours_latency: bool, mesh: Mesh | None) -> None:
        super().__init__(config, favours_latency, mesh)
        # Held from now, since a trainer may delete its first checkpoint.
        self._spares = self._started.source.spare_tensors(self._engine.runner.model.spec)

    @property
    def params(self) -> Params:
        """A new copy of the weights, in the engine's type, as a tree of plain arrays."""

        def read(engine: Engine) -> Params:
            engine.runner.weights.prepare()  # So that not even the first update compiles.
            params, mesh = engine.sleep_mode.read_weights(), self._callers_mesh
            return jax.tree.map(mesh.adopt, params) if mesh else params

        return _wait(self._loop.call(read))

    @property
    def weight_version(self) -> int:
        """0 at first, and one more after each `update_weights`."""
        return self._engine.runner.weight_version

    @property
    def is_sleeping(self) -> bool:
        return self._engine.sleep_mode.sleep_level is not None

    def update_weights(self, params: Any, *, mode: Literal["wait", "keep"] = "wait") -> int:
        """Take a tree like `params`, or arrays under Hugging Face's names. Returns its version.

        With "wait", open requests first finish on the old weights. With "keep", they carry on.
        """
        if mode not in ("wait", "keep"):
            raise RequestError("mode", f'must be "wait" or "keep", not {brief(mode)}')
        flat = check_params(params, self._engine.runner.model.spec)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(flat)):
            raise RequestError("params", "holds tracers: call update_weights outside jax.jit")
        call: Callable = self._loop.call_when_idle if mode == "wait" else self._loop.call
        return _wait(call(lambda engine: engine.sleep_mode.write_weights(flat)))

    def update_adapter(self, name: str, params: Any, *, scale: float = 1.0) -> LoRARequest:
        """Make or replace a LoRA adapter, which adds `scale * lora_B @ lora_A` to each matrix."""
        if not (name and isinstance(name, str)):
            raise RequestError("name", f"must be a non-empty string, not {brief(name)}")
        with outside_callers_mesh():
            adapter = self._adapter_maker.make(params, scale)
        self._inputs.adapters.named[name] = NamedAdapter(adapter, name)
        return LoRARequest(name)

    def token_logprobs(self, params: Any, token_ids: Any) -> Array:
        """For `[batch, length]` ids, the `[batch, length - 1]` logprobs of each next token.

        It is pure, so it can be jitted and differentiated. Pad on the right, with any id.
        """
        return dense.token_logprobs(self._engine.runner.model.spec, params, token_ids)

    def sleep(self, level: Literal[0, 1, 2] = 0) -> None:
        """Free the KV pool, once idle. Level 1 moves the weights to the host; 2 drops them."""
        if level not in (0, 1, 2):
            raise RequestError("level", f"must be 0, 1 or 2, not {brief(level)}")
        _wait(self._loop.call_when_idle(lambda engine: engine.sleep_mode.sleep(level)))

    def wake_up(self) -> None:
        # Asked on the engine's thread, where an interrupted `sleep` may still be running.
        if _wait(self._loop.call(lambda engine: engine.sleep_mode.sleep_level)) is not None:
            _wait(self._loop.call_when_idle(lambda engine: engine.sleep_mode.wake_up()))

    def warm_up(self) -> None:
        """Compile every step now, and not when its shape is first needed."""
        _wait(self._loop.call(lambda engine: engine.runner.executor.compile_all()))

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder that `LLM` and `jaxserve serve` load. It appears all at once."""
        with new_folder(folder) as draft:
            params = _wait(self._loop.call(lambda e: e.sleep_mode.read_weights(jax.device_get)))
            spec, tokenizer = self._engine.runner.model.spec, self._inputs.tokenizer
            save_model(draft, as_tensors(params, spec), self._started.source, self._spares)
            if tokenizer:
                tokenizer.hugging_face.save_pretrained(draft)

    @cached_property
    def _adapter_maker(self) -> AdapterMaker:
        return AdapterMaker(self._engine.runner)


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, a call that has not begun never does.
