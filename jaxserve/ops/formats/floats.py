"""Matrices as they come, in the engine's type."""

import math

import numpy as np
from jax import Array

from jaxserve.ops.formats.base import WeightFormat


class Floats(WeightFormat):
    is_quantised = False

    def encode(self, matrix: Array, across: str | None) -> tuple[Array, None]:
        return matrix, None

    def decode(self, data: Array, scales: Array | None) -> Array:
        return data

    def stored_bytes(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return math.prod(shape) * dtype.itemsize


FLOATS = Floats()
