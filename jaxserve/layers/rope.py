"""Rotary position angles. A scaling's fields have their names in `config.json`."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class LinearScaling:
    """Slows every wavelength by `factor`. The other kinds keep a share of the short ones."""

    rope_type: ClassVar[str] = "linear"
    factor: float

    def kept(self, frequencies: np.ndarray) -> np.ndarray:
        return np.zeros_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling(LinearScaling):
    rope_type = "llama3"
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def kept(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])


@dataclass(frozen=True)
class YarnScaling(LinearScaling):
    rope_type = "yarn"
    original_max_position_embeddings: float
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool

    def kept(self, frequencies: np.ndarray) -> np.ndarray:
        """A ramp between the indices that turn `beta_fast` and `beta_slow` times in a text."""
        turns = np.array([self.beta_fast, self.beta_slow])
        edges = 2 * np.pi * turns / self.original_max_position_embeddings
        low, high = np.log(edges) / np.log(frequencies[1])
        if self.truncate:
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
        return 1 - np.clip((np.arange(len(frequencies)) - low) / (high - low or 1e-3), 0, 1)


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | None = None

    def cos_sin(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """Two `float32[T, head_dim / 2]` arrays."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.scaling:
            kept = self.scaling.kept(frequencies)
            frequencies *= kept + (1 - kept) / self.scaling.factor
        angles = positions.astype(jnp.float32)[:, None] * frequencies.astype(np.float32)[None]
        radius = self.scaling.attention_factor if isinstance(self.scaling, YarnScaling) else 1
        return radius * jnp.cos(angles), radius * jnp.sin(angles)

    def stretch(self, stated_length: int) -> int:
        """People add scaling to a config, and leave its length as it was."""
        if self.scaling is None or isinstance(self.scaling, Llama3Scaling):
            return stated_length
        original = getattr(self.scaling, "original_max_position_embeddings", stated_length)
        return max(int(original * self.scaling.factor), stated_length)
