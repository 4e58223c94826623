"""Rotary position angles."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | None = None

    def cos_sin(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """Two `float32[T, head_dim / 2]` arrays."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.scaling:
            frequencies = self.scaling.apply(frequencies)
        angles = positions.astype(jnp.float32)[:, None] * frequencies.astype(np.float32)[None]
        return jnp.cos(angles), jnp.sin(angles)
