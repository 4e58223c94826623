"""Normalisation."""

import jax
from flax import nnx
from jax import Array

from jaxserve.layers.parameter import Loader, Parameter, Weighted
from jaxserve.layers.residual import Residual


class RMSNorm(Weighted):
    """Divides each vector by its root mean square, and multiplies it by `offset + scale`.

    Args:
        name: the scale's key in `llm.params`.
        module: its module on the Hub, such as `input_layernorm`.
        size: the length of a vector.
        epsilon: added to the mean square.
        offset: 1 for a model that stores its scales less one.
    """

    def __init__(
        self, name: str, module: str, size: int, epsilon: float, offset: float = 0
    ) -> None:
        self.parameters = (Parameter(name, f"{module}.weight", (size,)),)
        self.epsilon, self.offset = epsilon, offset

    def load(self, arrays: list[Array], loader: Loader) -> None:
        self.ops, self.scale = loader.ops, nnx.Param(arrays[0])

    def arrays(self) -> tuple[Array, ...]:
        return (self.scale[...],)

    @jax.named_scope("norm")
    def __call__(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.scale[...], self.epsilon, live, self.offset)

    @jax.named_scope("norm")
    def add(self, x: Residual, live: Array) -> tuple[Array, Array]:
        """The stream with what was pending added, and the norm of that."""
        if x.pending is None:
            return x.stream, self(x.stream, live)
        scale = self.scale[...]
        return self.ops.add_rms_norm(x.stream, x.pending, scale, self.epsilon, live, self.offset)
