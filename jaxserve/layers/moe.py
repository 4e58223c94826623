"""A mixture of experts. Routing is plain JAX, and a backend only multiplies by the chosen."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Linear, Vectors, biases_of
from jaxserve.layers.mlp import MLP
from jaxserve.layers.parameter import INPUTS, OUTPUTS, Parameter, Stored
from jaxserve.layers.residual import Update
from jaxserve.layers.sums import sum_in_order
from jaxserve.ops.interface import Activation, Routing


class Mixture(NamedTuple):
    """Each token goes to `top_k` of `num_experts` MLPs."""

    num_experts: int
    top_k: int
    size: int
    """Of an expert's gate."""
    renormalize: bool = True
    """Whether the chosen experts' weights are scaled to add up to 1."""


class Groups(NamedTuple):
    """The experts lie in `total` equal groups, and a token draws on the best `chosen` alone."""

    total: int = 1
    chosen: int = 1


def likeliest(logits: Array, top_k: int, renormalize: bool = True) -> Routing:
    """Under a softmax, weighted by their probabilities."""
    best, experts = lax.top_k(logits, top_k)
    odds = jnp.exp(best - best[:, :1])
    total = sum_in_order(odds if renormalize else jnp.exp(logits - best[:, :1]))
    return Routing(experts, odds / total[:, None])


class Router(nnx.Module):
    """Chooses each token's experts. Ties go to the first."""

    def __init__(self, width: int, mixture: Mixture) -> None:
        self.mixture = mixture
        # It is never quantised: rounding would change routes.
        self.matrix = Linear(Parameter("router", "mlp.gate.weight", (mixture.num_experts, width)))

    def __call__(self, x: Array, live: Array) -> Routing:
        return self.route(self.matrix.in_float32(x, live))

    def route(self, logits: Array) -> Routing:
        return likeliest(logits, self.mixture.top_k, self.mixture.renormalize)


class SigmoidRouter(Router):
    """Scores each expert on its own. A bias sways the choice, and leaves the weights alone."""

    def __init__(
        self,
        width: int,
        mixture: Mixture,
        groups: Groups = Groups(),  # noqa: B008  It is immutable.
        scale: float = 1,
        bias_module: str = "mlp.gate",
    ) -> None:
        super().__init__(width, mixture)
        self.groups, self.scale = groups, scale
        # Its values lie too close together for bfloat16 to tell them apart.
        tensor, shape = f"{bias_module}.e_score_correction_bias", (mixture.num_experts,)
        self.bias = Vectors(
            Parameter("router_bias", tensor, shape, is_float32=True, is_buffer=True)
        )

    def route(self, logits: Array) -> Routing:
        scores = jax.nn.sigmoid(logits)
        _, experts = lax.top_k(
            self._in_best_groups(scores + self.bias.only[None]), self.mixture.top_k
        )
        weights = jnp.take_along_axis(scores, experts, axis=1)
        if self.mixture.renormalize:
            weights /= sum_in_order(weights)[:, None] + 1e-20
        return Routing(experts, weights * self.scale)

    def _in_best_groups(self, scores: Array) -> Array:
        """A group is as good as its two best experts together."""
        if self.groups.chosen == self.groups.total:
            return scores
        grouped = scores.reshape(len(scores), self.groups.total, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=2), self.groups.chosen)
        is_chosen = (best[..., None] == jnp.arange(self.groups.total)[None, None]).any(axis=1)
        return jnp.where(is_chosen[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Experts(nnx.Module):
    """MLPs, of which a token passes through those that it is routed to. "relu2" takes no gate."""

    def __init__(
        self,
        width: int,
        mixture: Mixture,
        activation: Activation = "silu",
        has_biases: bool = False,
        module: str = "mlp.experts",
    ) -> None:
        self.width, self.mixture, self.activation = width, mixture, activation

        def matrices(name: str, shape: tuple[int, int], split: int, stack: Stored) -> Parameter:
            return Parameter(
                f"expert_{name}",
                f"{module}.{{expert}}.{name}_proj.weight",
                (mixture.num_experts, *shape),
                split,
                takes_lora=True,
                may_be_quantised=True,
                stack=stack.within(f"{module}."),
            )

        size = mixture.size
        gate = matrices("gate", (size, width), OUTPUTS, Stored("gate_up_proj", 2 * size))
        up = matrices("up", (size, width), OUTPUTS, Stored("gate_up_proj", 2 * size, size))
        down = matrices("down", (width, size), INPUTS, Stored("down_proj"))
        if activation == "relu2":
            self.gate_up = Linear(replace(up, stack=Stored(f"{module}.up_proj")))
        else:
            self.gate_up = Linear(gate, up, gated=True)
        self.down = Linear(down)
        self.gate_up_biases = nnx.data(biases_of(gate, up) if has_biases else None)
        self.down_bias = nnx.data(biases_of(down) if has_biases else None)

    def __call__(self, x: Array, routing: Routing, context: ForwardContext) -> Update:
        add_share = partial(
            self.down.ops.add_experts,
            x=x,
            routing=routing,
            gate_up=self.gate_up.weight,
            down=self.down.weight,
            live=context.live,
            activation=self.activation,
            biases=self.gate_up_biases.arrays() if self.gate_up_biases else (),
            low_ranks=(self.gate_up.lora(context), self.down.lora(context)),
        )
        update = self.down.as_update(add_share, len(x), "mlp")
        if not self.down_bias:
            return update
        chosen = self.down_bias.only[routing.experts].astype(jnp.float32)
        return update.with_bias(sum_in_order(chosen * routing.weights[..., None]))

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device. Tiles' padding adds half as much again."""
        size = -(-self.mixture.size // num_shards)
        return self.mixture.top_k * (4 * itemsize * size + 6 * (3 * size + 2 * self.width))


class MoE(nnx.Module):
    """A router and its experts, and perhaps a dense MLP that every token also passes through."""

    def __init__(self, router: Router, experts: Experts, shared: MLP | None = None) -> None:
        self.router, self.experts, self.shared = router, experts, nnx.data(shared)

    @jax.named_scope("mlp")
    def __call__(self, x: Array, context: ForwardContext) -> Update:
        routed = self.experts(x, self.router(x, context.live), context)
        return routed.plus(self.shared(x, context)) if self.shared else routed

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        shared = self.shared.activation_bytes(itemsize, num_shards) if self.shared else 0
        return self.experts.activation_bytes(itemsize, num_shards) + shared
