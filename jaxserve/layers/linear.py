"""Products with matrices, which are declared as `[outputs, inputs]`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.parameter import INPUTS, OUTPUTS, Loader, Parameter, Weighted
from jaxserve.layers.residual import AXIS, Update
from jaxserve.ops.formats import Quantised, WeightFormat
from jaxserve.ops.interface import Activation, DenseOps, LowRank, PackedWeight


def column_parallel(
    name: str, tensor: str, outputs: int, inputs: int, heads: int | None = None
) -> Parameter:
    """A block's matrix, of whose outputs each device computes some."""
    shape = outputs, inputs
    return Parameter(name, tensor, shape, OUTPUTS, heads, takes_lora=True, may_be_quantised=True)


def row_parallel(name: str, tensor: str, outputs: int, inputs: int) -> Parameter:
    """A block's matrix, of whose inputs each device has some. Their results are added up."""
    shape = outputs, inputs
    return Parameter(name, tensor, shape, INPUTS, takes_lora=True, may_be_quantised=True)


class Linear(Weighted):
    """Matrices that share an input, fused into one product.

    Args:
        *matrices: each may have a first axis of experts.
        gated: whether they are a pair (gate, up), for `gate`.
    """

    def __init__(self, *matrices: Parameter, gated: bool = False) -> None:
        self.parameters, self.gated = matrices, gated

    @property
    def name(self) -> str:
        return "_".join(matrix.name for matrix in self.parameters)

    @property
    def weight(self) -> PackedWeight:
        return self.packed.get_value()

    def load(self, arrays: list[Array], loader: Loader) -> None:
        first = self.parameters[0]
        self.ops, self.num_shards = loader.ops, loader.num_shards
        weight_format = first.format(loader.format)
        across = AXIS if first.split == INPUTS and loader.num_shards > 1 else None
        self.packed = nnx.Param(_pack(loader.ops, arrays, self.gated, weight_format, across))

    def arrays(self) -> tuple[Array, ...]:
        has_experts = self.parameters[0].has_experts
        return (jax.vmap(self.ops.unpack) if has_experts else self.ops.unpack)(self.weight)

    def __call__(self, x: Array, context: ForwardContext) -> tuple[Array, ...]:
        """`x @ matrix.T` for each matrix."""
        return self.ops.linear(x, self.weight, context.live, self.lora(context))

    def gate(self, x: Array, activation: Activation, context: ForwardContext) -> Array:
        """`activation(x @ gate.T) * (x @ up.T)`."""
        return self.ops.gated_linear(x, self.weight, context.live, self.lora(context), activation)

    def in_float32(self, x: Array, live: Array) -> Array:
        """The product with its one matrix, unrounded."""
        return self.ops.logits(x, self.weight, live)

    def update(self, x: Array, context: ForwardContext, scope: str) -> Update:
        """The product with its one matrix, for the residual stream."""

        def add_share(stream: Array) -> Array:
            return self.ops.add_linear(stream, x, self.weight, context.live, self.lora(context))

        return self.as_update(add_share, len(x), scope)

    def as_update(self, add_share: Callable[[Array], Array], num_tokens: int, scope: str) -> Update:
        """For a function that ends in a product with this layer."""
        dtype = jnp.dtype(jnp.float32) if self.ops.float32_products else self.weight.dtype
        shape = num_tokens, self.weight.outputs[0]
        return Update(add_share, shape, dtype, self.num_shards, scope)

    def lora(self, context: ForwardContext) -> LowRank | None:
        return context.lora.get(self.name) if context.lora else None


class Vectors(Weighted):
    """Parameters that are held as they come, such as biases."""

    def __init__(self, *vectors: Parameter) -> None:
        self.parameters = vectors

    def load(self, arrays: list[Array], loader: Loader) -> None:
        self.vectors = nnx.List(map(nnx.Param, arrays))

    def arrays(self) -> tuple[Array, ...]:
        return tuple(vector[...] for vector in self.vectors)

    @property
    def only(self) -> Array:
        (vector,) = self.arrays()
        return vector

    def added_to(self, results: Sequence[Array]) -> tuple[Array, ...]:
        """Each to its own result of a `Linear`."""
        return tuple(x + bias[None] for x, bias in zip(results, self.arrays(), strict=True))


def biases_of(*matrices: Parameter) -> Vectors:
    """Each is split as its matrix's outputs are."""
    return Vectors(
        *(
            Parameter(
                f"{matrix.name}_bias",
                matrix.tensor.removesuffix("weight") + "bias",
                matrix.shape[:-1],
                split=-1 if matrix.split == OUTPUTS else None,
                heads=matrix.heads,
            )
            for matrix in matrices
        )
    )


@partial(jax.jit, static_argnums=(0, 2, 3, 4))  # Compiled once a shape, not once a matrix.
def _pack(
    ops: DenseOps, matrices: Sequence[Any], gated: bool, format: WeightFormat, across: str | None
) -> PackedWeight:
    pack = partial(ops.pack, gated=gated, format=format, across=across)
    if isinstance(matrices[0], Quantised):
        pack = partial(ops.pack_quantised, gated=gated)
    return (jax.vmap(pack) if matrices[0].ndim == 3 else pack)(*matrices)
