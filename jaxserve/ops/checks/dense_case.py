"""Small random products, on which a kernel is compared with plain XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.checks.random_codes import random_matrix
from jaxserve.ops.formats import INT4, INT8, Grouped, Quantised
from jaxserve.ops.interface import DenseOps, Routing
from jaxserve.ops.xla import XlaDense

# The sizes fill no whole number of a kernel's blocks.
_TOKENS, _WIDTH, _EXPERT_WIDTH, _EXPERTS = 37, 320, 80, 4
_GROUPED = Grouped("uint4", 32, is_indexed=True), Grouped("fp4", 16), Grouped("fp8", 128), INT4


def dense_error(ops: DenseOps) -> float:
    """The largest difference from `XlaDense` on quantised products and on a layer of experts.

    Rounding gives about 0.01 and a fault about 1, or NaN.
    """
    rng = np.random.default_rng(0)

    def matrices(*shape: int) -> np.ndarray:
        return (rng.standard_normal(shape) * shape[-1] ** -0.5).astype(jnp.bfloat16)

    operands = (
        rng.standard_normal((_TOKENS, _WIDTH)).astype(jnp.bfloat16),
        rng.standard_normal((_TOKENS, _EXPERTS), np.float32),
        matrices(_EXPERTS, _EXPERT_WIDTH, _WIDTH),
        matrices(_EXPERTS, _EXPERT_WIDTH, _WIDTH),
        matrices(_EXPERTS, _WIDTH, _EXPERT_WIDTH),
        *(random_matrix(format, (_EXPERT_WIDTH, _WIDTH)) for format in _GROUPED),
    )
    result, expected = (np.asarray(_run(each, *operands)) for each in (ops, XlaDense()))
    return float(np.abs(result - expected).max())


@partial(jax.jit, static_argnums=0)
def _run(
    ops: DenseOps, x: Array, router: Array, gate: Array, up: Array, down: Array, *grouped: Quantised
) -> Array:
    """The experts have one matrix of each type."""
    live = jnp.int32(_TOKENS)
    packed = ops.pack(up[0], format=INT8), *map(ops.pack_quantised, grouped)
    product = jnp.hstack([ops.linear(x, weight, live)[0] for weight in packed])
    weights = (
        jax.vmap(partial(ops.pack, gated=True))(gate, up),
        jax.vmap(partial(ops.pack, format=INT8))(down),
    )
    zeros = jnp.zeros(x.shape, jnp.float32)
    logits, experts = jax.lax.top_k(router, 2)
    mixed = ops.add_experts(zeros, x, Routing(experts, jax.nn.softmax(logits)), *weights, live)
    return jnp.concatenate([product.astype(jnp.float32), mixed], axis=1)
