"""What `LLM` and `AsyncLLM` share: a core in the caller's process, and a client to it."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.engine.client import EngineClient
from jaxserve.engine.core import EngineCore
from jaxserve.engine.pooling.core import PoolingCore
from jaxserve.engine.startup import describe_pooling, model_files, start_engine
from jaxserve.errors import StartupError
from jaxserve.requests.hooks import Hooks
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.runner.mesh import CallersMesh


class BaseLLM:
    def __init__(
        self,
        config: EngineConfig,
        favours_latency: bool,
        mesh: Mesh | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        self._callers_mesh = given = None if mesh is None else CallersMesh(mesh)
        if given:
            if (size := config.tensor_parallel_size) not in (1, given.size):
                raise StartupError(
                    f"tensor_parallel_size is {size}, but the mesh gives {given.size}"
                )
            config = replace(config, tensor_parallel_size=given.size)
        files = model_files(config)
        with outside_callers_mesh():
            own = given.mesh if given else None
            if not (pooling := describe_pooling(config, files)):
                self._core = EngineCore(
                    start_engine(
                        config, favours_latency=favours_latency, mesh=own, hooks=hooks, files=files
                    )
                )
            elif mesh or hooks:
                raise StartupError("a pooling model takes no mesh and no hooks")
            else:
                self._core = PoolingCore(config, pooling)
        self._inputs = self._core.inputs
        self._client = EngineClient(self._inputs, self._core.connect)
        self._close = weakref.finalize(self, self._core.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineConfig) -> Self:
        """Takes an `EngineArgs`."""
        return cls(**vars(engine_args))

    @property
    def llm_engine(self) -> SimpleNamespace:
        """Only `model_config.max_model_len`, which is where vLLM's scripts read the window."""
        window = self._inputs.max_model_len
        return SimpleNamespace(model_config=SimpleNamespace(max_model_len=window))

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._inputs.require_tokenizer("get_tokenizer").hugging_face

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request with no parameters gets: see the `generation_config` setting."""
        defaults = self._inputs.info.sampling_defaults
        usual_length = max(SamplingParams().max_tokens or 0, defaults.get("min_tokens", 0))
        arguments: dict[str, Any] = {"max_tokens": usual_length} | defaults
        return SamplingParams(**arguments)

    def close(self) -> None:
        """Stops the engine and frees its memory. Open requests raise `EngineStoppedError`."""
        self._close()


def outside_callers_mesh() -> AbstractContextManager:
    """It would clash with the engine's. To `jit`'s cache, a cleared mesh differs from none."""
    return nullcontext() if jax.sharding.get_mesh().empty else jax.set_mesh(None)
