"""Runs the vision tower, and hands its output to the decoder."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.layers.decoder import Replacements
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import NO_ROW, DeviceState, Part
from jaxserve.scheduler.plan import Encoding
from jaxserve.vision.spec import Vision

_Payload = tuple[np.ndarray, np.ndarray, tuple[Any, ...]]
"""The rows of the cache to write, the first stage and the end of the last, and a tile's inputs."""


class ImageEncoder:
    def __init__(self, executor: Executor, model: Model, vision: Vision) -> None:
        self._executor, self._vision = executor, vision
        idle = {size: self._payload(size, vision.blank_inputs(size), []) for size in vision.sizes}
        program = Program(partial(_encode, model), idle, ("tower",), ("image_cache", "image_carry"))
        self._launch = executor.add("encode", program)
        shape = model.limits.image_rows, 1 + len(vision.added_layers), model.spec.hidden_size

        def blank() -> dict[Part, Array]:
            return {
                "image_cache": jnp.zeros(shape, model.backend.dtype),
                "image_carry": jnp.zeros(vision.carry_shape(vision.sizes[-1]), jnp.float32),
            }

        executor.declare("image_cache", blank)

    def encode(self, encodings: Iterable[Encoding]) -> None:
        for tile, rows, stages in encodings:
            if stages:  # With no step to wait for, all would queue up ahead of the next request.
                self._executor.state.image_carry.block_until_ready()
            self._launch(tile.size, self._payload(tile.size, tile.inputs, rows, stages))

    def _payload(
        self,
        size: int,
        inputs: tuple[np.ndarray, ...],
        rows: list[int],
        stages: range | None = None,
    ) -> _Payload:
        padded = rows + [NO_ROW] * (self._vision.num_tokens(size) - len(rows))
        stages = stages or range(self._vision.num_stages)
        return np.array(padded, np.int32), np.array([stages.start, stages.stop], np.int32), inputs


def _encode(
    model: Model, size: int, payload: _Payload, state: DeviceState
) -> tuple[DeviceState, None]:
    rows, (first, end), inputs = jax.tree.map(jnp.asarray, payload)
    cache, carry = state.image_cache, state.image_carry
    tower = jax.tree.unflatten(model.tower_structure, state.tower)
    kept, is_last = carry[:size], end == model.limits.image_stages
    own = lax.cond(first == 0, lambda: tower.begin(*inputs), lambda: kept)
    own = tower.advance(own, first, end, *inputs)
    # A tile that is encoded at once may come between another's stages.
    carry = carry.at[:size].set(jnp.where(is_last, kept, own))
    nothing = jnp.zeros((len(rows), *cache.shape[1:]), jnp.float32)
    output = lax.cond(is_last, lambda: tower.finish(own), lambda: nothing)
    cache = cache.at[rows].set(output.astype(cache.dtype), mode="drop")
    return state._replace(image_cache=cache, image_carry=carry), None


def with_images(
    vision: Vision, cache: Array, rows: Array, additions: dict[int, Array]
) -> tuple[Replacements, dict[int, Array]]:
    """For `Decoder`: the embeddings of a batch's image tokens, and `additions` with theirs."""
    is_image, found = rows >= 0, cache[jnp.maximum(rows, 0)].astype(jnp.float32)
    additions = dict(additions)
    for place, layer in enumerate(vision.added_layers, 1):
        own = jnp.where(is_image[:, None], found[:, place], 0)
        additions[layer] = additions[layer] + own if layer in additions else own
    return Replacements(is_image, found[:, 0]), additions
