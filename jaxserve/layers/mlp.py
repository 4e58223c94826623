"""A block's feed-forward half: one gated MLP, or a mixture of them."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Linear, column_parallel, row_parallel
from jaxserve.layers.parameter import INPUTS, OUTPUTS, Parameter, Stack
from jaxserve.layers.residual import Update
from jaxserve.ops.interface import Activation, Routing


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, from `width` through `size` and back."""

    def __init__(self, width: int, size: int, activation: Activation = "silu") -> None:
        self.size, self.activation = size, activation
        self.gate_up = Linear(
            column_parallel("gate", "mlp.gate_proj.weight", size, width),
            column_parallel("up", "mlp.up_proj.weight", size, width),
            gated=True,
        )
        self.down = Linear(row_parallel("down", "mlp.down_proj.weight", width, size))

    @jax.named_scope("mlp")
    def __call__(self, x: Array, context: ForwardContext) -> Update:
        return self.down.update(self.gate_up.gate(x, self.activation, context), context, "mlp")

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        return 4 * itemsize * -(-self.size // num_shards)


class Router(Protocol):
    """A hashable function from float32 logits `[T, experts]` to each token's experts."""

    @property
    def top_k(self) -> int: ...

    def __call__(self, logits: Array) -> Routing: ...


@dataclass(frozen=True)
class SoftmaxRouter:
    """The `top_k` likeliest experts, weighted by their probabilities. Ties go to the first."""

    top_k: int
    renormalize: bool
    """Whether the chosen weights are scaled to add up to 1."""

    def __call__(self, logits: Array) -> Routing:
        best, experts = jax.lax.top_k(logits, self.top_k)
        odds = jnp.exp(best - best[:, :1])
        total = _sum_in_order(odds if self.renormalize else jnp.exp(logits - best[:, :1]))
        return Routing(experts, odds / total[:, None])


class MoE(nnx.Module):
    """`count` gated MLPs of `size`, among which a router chooses for each token."""

    def __init__(
        self, width: int, size: int, count: int, route: Router, activation: Activation = "silu"
    ) -> None:
        self.width, self.size, self.route, self.activation = width, size, route, activation

        def experts(name: str, shape: tuple[int, int], split: int, stack: Stack) -> Parameter:
            tensor = f"mlp.experts.{{expert}}.{name}_proj.weight"
            return Parameter(
                f"expert_{name}", tensor, (count, *shape), split, may_be_quantised=True, stack=stack
            )

        # It is never quantised: rounding would change routes.
        self.router = Linear(Parameter("router", "mlp.gate.weight", (count, width)))
        self.gate_up = Linear(
            experts("gate", (size, width), OUTPUTS, Stack("mlp.experts.gate_up_proj", 0, 2)),
            experts("up", (size, width), OUTPUTS, Stack("mlp.experts.gate_up_proj", 1, 2)),
            gated=True,
        )
        self.down = Linear(experts("down", (width, size), INPUTS, Stack("mlp.experts.down_proj")))

    @jax.named_scope("mlp")
    def __call__(self, x: Array, context: ForwardContext) -> Update:
        add_share = partial(
            self.down.ops.add_experts,
            x=x,
            routing=self.route(self.router.in_float32(x, context.live)),
            gate_up=self.gate_up.weight,
            down=self.down.weight,
            live=context.live,
            activation=self.activation,
        )
        return self.down.as_update(add_share, len(x), "mlp")

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device. Tiles' padding adds half as much again."""
        size = -(-self.size // num_shards)
        return self.route.top_k * (4 * itemsize * size + 6 * (3 * size + 2 * self.width))


def _sum_in_order(x: Array) -> Array:
    """Each row's, by halves. XLA's own order, and so its rounding, may depend on the batch."""
    while x.shape[1] > 1:
        x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2)))
        first, second = jnp.split(x, 2, axis=1)
        x = first + second
    return x[:, 0]
