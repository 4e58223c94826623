"""Small random inputs, on which the fused kernels are compared with their steps in plain XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.ops.interface import AttentionOps, DenseOps, PageShape
from jaxserve.ops.rotary import Rotary, rotate_then_write
from jaxserve.ops.xla import XlaDense


def norm_error(ops: DenseOps, width: int) -> float:
    """The largest difference in the sum or in its norm."""
    rng = np.random.default_rng(0)
    stream = rng.standard_normal((5, width), np.float32)
    update = rng.standard_normal(stream.shape).astype(jnp.bfloat16)
    scale = rng.uniform(-0.5, 0.2, width).astype(jnp.bfloat16)

    def run(ops: DenseOps) -> object:
        add_norm = partial(ops.add_rms_norm, epsilon=0.5, live=jnp.int32(len(stream)), offset=1)
        return jax.jit(add_norm)(stream, update, scale)

    return _largest_difference(run(ops), run(XlaDense()))


def rope_error(ops: AttentionOps, num_heads: int, page: PageShape, share: float = 1) -> float:
    """The largest difference in the queries, or anywhere in the pool. Some tokens are skipped."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape).astype(jnp.bfloat16)

    slots = np.array([2 * page.tokens + 1, -1, 0, page.tokens - 1, page.tokens, -1], np.int32)
    kv = jax.tree.map(lambda pool: normal(*pool.shape), ops.allocate(3, page, jnp.bfloat16))
    counts = num_heads, page.kv_heads, page.kv_heads
    heads = [normal(len(slots), count, page.head_dim) for count in counts]
    angles = rng.uniform(0, 7, (len(slots), int(page.head_dim * share) // 2)).astype(np.float32)
    rotary = Rotary(XlaDense(), jnp.cos(angles), jnp.sin(angles), jnp.int32(len(slots)))
    fused, in_steps = (
        jax.jit(function)(kv, *heads, rotary, slots)
        for function in (ops.rotate_and_write, partial(rotate_then_write, ops))
    )
    return _largest_difference(fused, in_steps)


def _largest_difference(result: object, expected: object) -> float:
    ours, theirs = (
        np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (result, expected)
    )
    return float(np.abs(ours - theirs).max())
