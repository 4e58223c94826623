"""A product of FP8 matrices inside a Triton kernel.

Hopper's tensor cores sum FP8 products with fewer bits than float32 has. Triton uses them only if
told how many products may be summed so, which `jnp.dot` can't say: it would widen to float16.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.lib.triton import dialect as triton
from jax._src.pallas.triton import lowering
from jax.extend.core import Primitive
from jax.interpreters import mlir

_dot = Primitive("fp8_dot")


def fp8_dot(left: Array, right: Array) -> Array:
    """`left @ right` in float32. Keep the shared axis short, since it is summed coarsely."""
    return _dot.bind(left, right)


@_dot.def_abstract_eval
def _result(left: Any, right: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray((left.shape[0], right.shape[1]), jnp.float32)


@lowering.register_lowering(_dot)
def _on_a_card(context: Any, left: Any, right: Any) -> Any:
    zeros = lowering._zeros(
        mlir.ir.RankedTensorType.get(context.avals_out[0].shape, mlir.ir.F32Type.get())
    )
    return triton.dot(left, right, zeros, max_num_imprecise_acc=context.avals_in[0].shape[1])


def _interpreted(left: Array, right: Array) -> Array:
    return left.astype(jnp.float32) @ right.astype(jnp.float32)


mlir.register_lowering(_dot, mlir.lower_fun(_interpreted, multiple_results=False))
