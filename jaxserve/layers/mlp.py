"""A block's dense feed-forward."""

import jax
from flax import nnx
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Linear, column_parallel, row_parallel
from jaxserve.layers.residual import Update
from jaxserve.ops.interface import Activation


class MLP(nnx.Module):
    """`down(hidden(x))`."""

    size: int
    down: Linear

    def hidden(self, x: Array, context: ForwardContext) -> Array:
        """`[T, size]`."""
        raise NotImplementedError

    @jax.named_scope("mlp")
    def __call__(self, x: Array, context: ForwardContext) -> Update:
        return self.down.update(self.hidden(x, context), context, "mlp")

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        return 4 * itemsize * -(-self.size // num_shards)


class GatedMLP(MLP):
    """`down(activation(gate(x)) * up(x))`, from `width` through `size` and back.

    Args:
        width: that of the residual stream.
        size: that of `gate` and `up`.
        activation: of the gate.
        module: its module on the Hub.
        prefix: of its keys in `llm.params`.
    """

    def __init__(
        self,
        width: int,
        size: int,
        activation: Activation = "silu",
        module: str = "mlp",
        prefix: str = "",
    ) -> None:
        self.size, self.activation = size, activation
        self.gate_up = Linear(
            column_parallel(f"{prefix}gate", f"{module}.gate_proj.weight", size, width),
            column_parallel(f"{prefix}up", f"{module}.up_proj.weight", size, width),
            gated=True,
        )
        self.down = Linear(row_parallel(f"{prefix}down", f"{module}.down_proj.weight", width, size))

    def hidden(self, x: Array, context: ForwardContext) -> Array:
        return self.gate_up.gate(x, self.activation, context)
