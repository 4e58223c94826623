"""Rotary position angles. A scaling's fields have their names in `config.json`."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class LinearScaling:
    """Slows every wavelength by `factor`. The next two kinds keep a share of the short ones."""

    rope_type: ClassVar[str] = "linear"
    factor: float

    def scaled(self, frequencies: np.ndarray) -> np.ndarray:
        kept = self.kept(frequencies)
        return frequencies * (kept + (1 - kept) / self.factor)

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
class ProportionalScaling(LinearScaling):
    """Only a share of the pairs turn, at the speeds that they would have if all did."""

    rope_type = "proportional"
    partial_rotary_factor: float

    def scaled(self, frequencies: np.ndarray) -> np.ndarray:
        turns = np.arange(len(frequencies)) < int(self.partial_rotary_factor * len(frequencies))
        return turns * frequencies / self.factor


@dataclass(frozen=True)
class LongRopeScaling:
    """Slows each pair by a factor of its own. A long text has other factors, from its start on."""

    rope_type: ClassVar[str] = "longrope"
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: int
    attention_factor: float

    def scaled(self, frequencies: np.ndarray) -> np.ndarray:
        return frequencies / np.array(self.short_factor)


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | LongRopeScaling | None = None
    share: float = 1
    """Of a head that turns, from its start."""
    sections: tuple[int, ...] = ()
    """For interleaved M-RoPE, how many pairs turn with time, with the row and with the column."""

    @property
    def short_context(self) -> int | None:
        """The length past which all of a text's positions turn otherwise, if there is one."""
        if isinstance(self.scaling, LongRopeScaling):
            return self.scaling.original_max_position_embeddings
        return None

    def pairs(self, head_dim: int) -> int:
        return int(head_dim * self.share) // 2

    def cos_sin(
        self, positions: Array, head_dim: int, is_long: Array | None = None
    ) -> tuple[Array, Array]:
        """Two `float32[T, pairs]` arrays, for positions `[T]`, or `[T, 3]` with `sections`."""
        pairs = self.pairs(head_dim)
        plain = self.theta ** -(np.arange(pairs) / pairs)
        frequencies = jnp.float32(self.scaling.scaled(plain) if self.scaling else plain)[None]
        if isinstance(self.scaling, LongRopeScaling) and is_long is not None:
            slowed = jnp.float32(plain / np.array(self.scaling.long_factor))[None]
            frequencies = jnp.where(is_long[:, None], slowed, frequencies)
        by_pair = positions[:, None] if positions.ndim == 1 else positions[:, self._axes(pairs)]
        angles = by_pair.astype(jnp.float32) * frequencies
        radius = getattr(self.scaling, "attention_factor", 1)
        return radius * jnp.cos(angles), radius * jnp.sin(angles)

    def _axes(self, pairs: int) -> np.ndarray:
        """The pairs take the axes in turn, and time has those that are left over."""
        turn, axis = np.divmod(np.arange(pairs), 3)
        return np.where(turn < np.array(self.sections)[axis], axis, 0)

    def as_llamas(self) -> "Rope":
        """The nearest that a Llama's config can describe, for a draft head."""
        is_known = type(self.scaling) in (LinearScaling, Llama3Scaling, YarnScaling)
        return Rope(self.theta, self.scaling if is_known else None)

    def stretch(self, stated_length: int) -> int:
        """People add scaling to a config, and leave its length as it was."""
        if not isinstance(self.scaling, LinearScaling) or isinstance(self.scaling, Llama3Scaling):
            return stated_length
        original = getattr(self.scaling, "original_max_position_embeddings", stated_length)
        return max(int(original * self.scaling.factor), stated_length)
