"""What a weight format must say. It is plain XLA, and so the reference for any kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A matrix `[outputs, inputs]` as data, with a first axis of outputs, and any scales."""

    is_quantised: ClassVar[bool] = True

    @property
    def for_tables(self) -> "WeightFormat":
        """That of the embedding and the head, which lose most from coarse rounding."""
        return self

    @abstractmethod
    def encode(self, matrix: Array, across: str | None) -> tuple[Array, Any]:
        """Its data and scales. `across` names the mesh's axis, if its inputs are split over one."""

    @abstractmethod
    def decode(self, data: Array, scales: Any) -> Array:
        """The rows that these stand for, in any float type."""

    @abstractmethod
    def stored_bytes(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        """Of a matrix, or a stack of them, that came in `dtype`."""

    def multiply(
        self, x: Array, data: Array, scales: Any, dtype: DTypeLike, result: DTypeLike
    ) -> Array:
        """`x @ matrix.T`, multiplied in `dtype`, and given as `result`."""
        return product("ti,oi->to", x, self.decode(data, scales).astype(dtype), result)


def product(spec: str, x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """An einsum in the matrix's type, with a result of `dtype`."""
    # A GPU's default for float32 is TF32, which keeps 10 bits.
    precision = lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None
    x = x.astype(matrix.dtype)
    return jnp.einsum(spec, x, matrix, precision=precision, preferred_element_type=dtype)
