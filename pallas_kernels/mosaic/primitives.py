"""Small operations of Mosaic GPU, with the differences between JAX releases kept in one place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import Ref

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)

_BEFORE_0_12 = jax.__version_info__ < (0, 12)


def kernel(
    body: Callable[..., None], *, name: str, interpret: bool, **options: Any
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )


def full(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def store(target: Ref, value: Array) -> None:
    """A store that may have bank conflicts, which 0.12 refuses unless told to accept them."""
    if _BEFORE_0_12:
        target[...] = value
    else:
        plgpu.store(target, value, optimized=False)


def matmul(a: Array, b: Ref, *, meanwhile: Callable[[], None], interpret: bool) -> Array:
    """Start `a @ b` on the tensor cores, call `meanwhile`, and wait for the product."""
    if interpret and _BEFORE_0_12:
        meanwhile()
        return _plain_matmul(a, b)

    def multiply(product: Ref) -> Array:
        plgpu.wgmma(product, a, b)
        meanwhile()
        return product[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def matmul_add(total: Array, a: Array, b: Ref, *, interpret: bool) -> Array:
    """`total + a @ b`, in the registers of `total`, and complete on return."""
    if interpret and _BEFORE_0_12:
        return total + _plain_matmul(a, b)
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(total))


def _plain_matmul(a: Array, b: Ref) -> Array:
    """For the interpreter of 0.11.2, whose `wgmma` takes nothing from registers."""
    product = jnp.dot(a, b[...], preferred_element_type=jnp.float32)
    plgpu.commit_smem()  # Unlike `wgmma`'s, a plain read needs a fence before a copy refills `b`.
    return product
