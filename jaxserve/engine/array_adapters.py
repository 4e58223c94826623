"""Makes LoRA adapters from a trainer's arrays, which stay on the device."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.errors import RequestError
from jaxserve.models.adapter import Adapter, AdapterError, Pairs, pair_tensors, place_pairs
from jaxserve.models.parameters import check_array, flatten
from jaxserve.runner import Runner
from jaxserve.runner.adapters import stack_pairs
from jaxserve.utils.checks import brief, is_number


class AdapterMaker:
    def __init__(self, runner: Runner) -> None:
        self._model, self._sharding = runner.model, runner.executor.sharding
        self._stack = jax.jit(self._scale_and_stack, out_shardings=self._sharding)

    def make(self, params: Any, scale: float) -> Adapter:
        """Hashing its contents would take them to the host, so it gets a digest of its own."""
        if not self._model.limits.adapter_slots:
            raise RequestError("update_adapter", "needs enable_lora")
        if not is_number(scale):
            raise RequestError("scale", f"must be a number, not {brief(scale)}")
        for name, leaf in (flat := flatten(params)).items():
            check_array("params", name or "its root", leaf)
        try:
            pairs = place_pairs(
                pair_tensors(flat), self._model.spec, self._model.limits.adapter_rank
            )
        except AdapterError as error:
            raise RequestError("params", str(error)) from error
        stacks, is_finite = self._stack(jax.device_put(pairs, self._sharding), float(scale))
        if not is_finite:
            raise RequestError("params", "has values that are not finite, once scaled")
        return Adapter({}, os.urandom(32), stacks)

    def _scale_and_stack(self, pairs: Pairs, scale: Any) -> tuple[Any, Array]:
        scaled = {key: (a, b.astype("float32") * scale) for key, (a, b) in pairs.items()}
        stacks = stack_pairs(self._model, scaled, jnp)
        return stacks, jnp.stack([jnp.isfinite(s).all() for s in jax.tree.leaves(stacks)]).all()
