"""Runs the vision tower, and hands its output to the decoder."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.layers.decoder import Replacements
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.model import Model
from jaxserve.runner.state import NO_ROW, DeviceState, Part
from jaxserve.scheduler.plan import Encoding
from jaxserve.vision.spec import Vision

_Payload = tuple[np.ndarray, tuple[np.ndarray, ...]]
"""The rows of the cache to write, and a tile's inputs."""


class ImageEncoder:
    def __init__(self, executor: Executor, model: Model, vision: Vision) -> None:
        self._vision = vision
        idle = {size: (self._padded(size, []), vision.blank_inputs(size)) for size in vision.sizes}
        program = Program(partial(_encode, model), idle, ("tower",), ("image_cache",))
        self._launch = executor.add("encode", program)
        shape = model.limits.image_rows, 1 + len(vision.added_layers), model.spec.hidden_size

        def blank() -> dict[Part, Array]:
            return {"image_cache": jnp.zeros(shape, model.backend.dtype)}

        executor.declare("image_cache", blank)

    def encode(self, encodings: Iterable[Encoding]) -> None:
        for tile, rows in encodings:
            self._launch(tile.size, (self._padded(tile.size, rows), tile.inputs))

    def _padded(self, size: int, rows: list[int]) -> np.ndarray:
        return np.array(rows + [NO_ROW] * (self._vision.num_tokens(size) - len(rows)), np.int32)


def _encode(
    model: Model, size: int, payload: _Payload, state: DeviceState
) -> tuple[DeviceState, None]:
    (rows, inputs), cache = payload, state.image_cache
    output = jax.tree.unflatten(model.tower_structure, state.tower)(*inputs)
    cache = cache.at[rows].set(output.astype(cache.dtype), mode="drop")
    return state._replace(image_cache=cache), None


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
