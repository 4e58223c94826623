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
from jaxserve.weights.lora import Adapter, Pair, Pairs, Target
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
    """Padded with zeros to the largest rank, and stacked over the blocks of a kind.

    Each stack goes by its matrix's name in the first of those.
    """
    rank, dtype = model.limits.adapter_rank, model.backend.dtype

    def padded(a: Any, b: Any) -> Pair:
        leading, missing = [(0, 0)] * (a.ndim - 2), (0, rank - a.shape[-2])
        a, b = a.astype(dtype), b.astype(dtype)
        return xp.pad(a, [*leading, missing, (0, 0)]), xp.pad(b, [*leading, (0, 0), missing])

    def stacked(keys: list[Target], shape: tuple[int, ...]) -> Pair:
        *experts, outputs, inputs = shape
        if not any(key.matrix in named for key in keys):  # Such zeros take no memory.
            leading = len(keys), *experts
            return xp.zeros((*leading, rank, inputs), dtype), xp.zeros(
                (*leading, outputs, rank), dtype
            )
        shrink, expand = zip(*(pair_of(key, shape) for key in keys), strict=True)
        return xp.stack(shrink), xp.stack(expand)

    def pair_of(key: Target, shape: tuple[int, ...]) -> Pair:
        if key in pairs:
            return padded(*pairs[key])
        if len(shape) == 3:
            return stacked([Target(key.matrix, expert) for expert in range(shape[0])], shape[1:])
        return np.zeros((rank, shape[1]), dtype), np.zeros((shape[0], rank), dtype)

    named, stacks = {key.matrix for key in pairs}, {}
    for kind, layers in _layers_by_kind(model.spec).items():
        for linear in model.spec.lora_targets(kind):
            for matrix in linear.parameters:
                keys = [Target(f"layers.{layer}.{matrix.name}") for layer in layers]
                stacks[keys[0].matrix] = stacked(keys, matrix.shape)
    return stacks


def lora_of(factors: Factors, slots: Array) -> list[dict[str, LowRank]]:
    """For `Decoder`, from each token's slot."""
    return [{name: LowRank(part, slots) for name, part in layer.items()} for layer in factors]


def _layers_by_kind(spec: ModelSpec) -> dict[int, list[int]]:
    kinds = spec.block_kinds
    return {kind: [n for n, own in enumerate(kinds) if own == kind] for kind in kinds}


def _pack(model: Model, stacks: dict[str, Any]) -> Factors:
    spec = model.spec
    factors: Factors = [{} for _ in range(spec.num_layers)]
    for kind, layers in _layers_by_kind(spec).items():
        for linear in spec.lora_targets(kind):
            pairs = [
                _own_share(own, spec.num_shards, *stacks[f"layers.{kind}.{own.name}"])
                for own in linear.parameters
            ]
            packed = jax.vmap(partial(model.backend.dense.pack_factors, gated=linear.gated))(pairs)
            for index, layer in enumerate(layers):
                take = partial(jax.lax.index_in_dim, index=index, keepdims=False)
                factors[layer][linear.name] = jax.tree.map(take, packed)
    return factors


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
