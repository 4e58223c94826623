"""The slots of LoRA adapters on the device. An adapter is data, so loading one compiles nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.layers.parameter import OUTPUTS, Parameter
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import LowRank
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import DeviceState, Factors
from jaxserve.weights.lora import Adapter, Pair, Pairs
from jaxserve.weights.sharding import own_share


class Adapters:
    def __init__(self, executor: Executor, model: Model) -> None:
        self._model = model
        executor.state = executor.state._replace(adapters=[])
        if model.limits.adapter_slots:
            blank = self._payload(0, Adapter({}, b""))
            program = Program(partial(_load, model), {1: blank}, updates=("adapters",))
            self._load = executor.add("load_adapter", program)
            executor.declare("adapters", lambda: {"adapters": _blank(model, blank[1])}, lasts=True)

    def load(self, slot: int, adapter: Adapter) -> None:
        self._load(1, self._payload(slot, adapter))

    def _payload(self, slot: int, adapter: Adapter) -> tuple[np.ndarray, dict[str, Pair]]:
        return np.array(slot, np.int32), adapter.stacks or stack_pairs(self._model, adapter.pairs)


def stack_pairs(model: Model, pairs: Pairs, xp: Any = np) -> dict[str, Pair]:
    """Each matrix's pairs, stacked by layer and padded with zeros to the largest rank."""
    rank, dtype, stacks = model.limits.adapter_rank, model.backend.dtype, {}
    for matrix in adapted_matrices(model.spec):
        outputs, inputs = matrix.shape
        nothing = np.zeros((0, inputs), dtype), np.zeros((outputs, 0), dtype)
        own = [pairs.get((layer, matrix.name), nothing) for layer in range(model.spec.num_layers)]
        stacks[matrix.name] = (
            xp.stack([xp.pad(a.astype(dtype), ((0, rank - len(a)), (0, 0))) for a, _ in own]),
            xp.stack([xp.pad(b.astype(dtype), ((0, 0), (0, rank - len(a)))) for a, b in own]),
        )
    return stacks


def adapted_matrices(spec: ModelSpec) -> list[Parameter]:
    """Those that an adapter may change in some block."""
    return [matrix for linear in spec.lora_targets.values() for matrix in linear.parameters]


def lora_of(factors: Factors, slots: Array) -> list[dict[str, LowRank]]:
    """For `Decoder`, from each token's slot."""
    return [{name: LowRank(part, slots) for name, part in layer.items()} for layer in factors]


def _pack(model: Model, stacks: dict[str, Any]) -> Factors:
    spec, packed = model.spec, {}
    for name, linear in spec.lora_targets.items():
        pairs = [_own_share(own, spec.num_shards, *stacks[own.name]) for own in linear.parameters]
        packed[name] = jax.vmap(partial(model.backend.dense.pack_factors, gated=linear.gated))(
            pairs
        )
    return [
        jax.tree.map(partial(jax.lax.index_in_dim, index=layer, keepdims=False), packed)
        for layer in range(spec.num_layers)
    ]


def _own_share(
    matrix: Parameter, num_shards: int, shrink: Array, expand: Array
) -> tuple[Array, Array]:
    """The factor that has the matrix's split dimension is split too, and needs no exchange."""
    if matrix.split == OUTPUTS:
        return shrink, own_share(matrix, num_shards, expand)
    return own_share(matrix, num_shards, shrink), expand


def _blank(model: Model, stacks: dict[str, Any]) -> Factors:
    one, count = jax.eval_shape(partial(_pack, model), stacks), model.limits.adapter_slots
    return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), one)


def _load(
    model: Model, size: int, payload: tuple[np.ndarray, dict[str, Pair]], state: DeviceState
) -> tuple[DeviceState, None]:
    slot, stacks = payload
    write = partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
    return state._replace(adapters=jax.tree.map(write, state.adapters, _pack(model, stacks))), None
