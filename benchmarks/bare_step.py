"""The model's step with no engine around it: recorded launches, replayed back to back."""

import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve import SamplingParams
from jaxserve.engine.startup import Started
from jaxserve.runner.footprint import state_bytes


class BareStep:
    """`users` requests decode from `context` tokens on. With no `steps`, they are prefilled."""

    def __init__(
        self, started: Started, users: int, context: int, steps: int, **sampling: Any
    ) -> None:
        engine, inputs = started.engine, started.inputs
        self.executor, self.spec = engine.runner.executor, engine.runner.model.spec
        self.itemsize = engine.runner.model.backend.dtype.itemsize
        self.users, self.context, self.steps = users, context, steps
        sampling.setdefault("temperature", 0)
        params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
        prompts = np.random.default_rng(0).integers(inputs.vocab_size, size=(users, context))
        requests = [inputs.request({"prompt_token_ids": ids}, params, "") for ids in prompts]
        engine.scheduler.reset_prefix_cache()
        for request in requests:
            engine.add(request)

        def is_prefilling() -> bool:
            lengths = [sequence.num_computed for sequence in engine.scheduler.running]
            return len(lengths) < users or min(lengths) < context

        while steps and is_prefilling():
            engine.step()
        self._start = _copy(
            {"rows": self.executor.state.rows, "settings": self.executor.state.settings}
        )
        with mock.patch.object(self.executor, "execute", wraps=self.executor.execute) as recorder:
            for _ in range(steps):
                engine.step()
            while is_prefilling():
                engine.step()
        self.commands = [call.args[0] for call in recorder.call_args_list]
        for request in requests:
            engine.abort(request.key)
        while engine.has_work:
            engine.step()

    def seconds(self) -> float:
        """For one decode step, or the whole prefill."""
        self.executor.state = self.executor.state.with_parts(_copy(self._start))
        jax.block_until_ready(self.executor.state)
        start = time.perf_counter()
        for command in self.commands:
            self.executor.execute(command)
        jax.block_until_ready(self.executor.state)
        return (time.perf_counter() - start) / (self.steps or 1)

    @property
    def tokens(self) -> int:
        return self.users * (1 if self.steps else self.context)

    @property
    def least_bytes(self) -> float:
        """Each weight and each cached key and value is read once, and a state read and written."""
        kv_values = self.users * self.context * self.spec.kv_values_per_token
        states = 2 * self.users * state_bytes(self.spec, max_drafts=0)
        return (self._layer_weights + self._head_weights + kv_values) * self.itemsize + states

    @property
    def least_flops(self) -> float:
        spec, keys_seen = self.spec, self.context if self.steps else self.context / 2
        attention = 2 * spec.num_layers * spec.num_heads * spec.head_dim * keys_seen
        return 2 * (
            self.tokens * (self._layer_weights + attention) + self.users * self._head_weights
        )

    @property
    def _head_weights(self) -> int:
        return self.spec.vocab_size * self.spec.hidden_size

    @property
    def _layer_weights(self) -> int:
        return self.spec.num_parameters - self._head_weights * (
            1 if self.spec.tied_embeddings else 2
        )


def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
