"""The entry points of two kernels that each save a layer several small launches."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import require_triton
from pallas_kernels.problem import check_operand


def triton_add_norm(
    stream: Array,
    update: Array,
    scale: Array,
    *,
    epsilon: float,
    offset: float = 0,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Add a sublayer's output to the residual stream, and RMS-normalise the sum.

    Args:
        stream: float32 `[T, width]`.
        update: `[T, width]` of any float type.
        scale: `[width]`. The normalised sum is multiplied by `offset + scale`.
        epsilon: added to the mean square.
        offset: 1 for models that store a norm's scale less one.
        interpret: run on the CPU, slowly.

    Returns:
        The float32 sum, and its norm in the type of `scale`.
    """
    require_triton()
    from pallas_kernels.norm_kernel import add_norm

    check_operand("stream", stream, "float32", (len(stream), len(scale)))
    check_operand("update", update, update.dtype, stream.shape)
    return add_norm(stream, update, scale, epsilon, offset, interpret)


def triton_rope_and_write(
    q: Array,
    k: Array,
    v: Array,
    cos: Array | None,
    sin: Array | None,
    k_pages: Array,
    v_pages: Array,
    slots: Array,
    *,
    interpret: bool = False,
) -> tuple[Array, Array, Array]:
    """Apply RoPE to queries and keys, and store the keys and values in their pages.

    Args:
        q: `[T, q_heads, D]`, where D is a power of 2.
        k: `[T, kv_heads, D]`, of the type of `q`.
        v: like `k`.
        cos: float32 `[T, P]`, or None for no RoPE. Each dimension i < P turns with i + P.
        sin: like `cos`.
        k_pages: bfloat16 `[P, page, kv_heads, D]`. It is updated in place if it is donated.
        v_pages: like `k_pages`.
        slots: int32 `[T]`, each token's page * page size + offset, or -1 to store nothing.
        interpret: run on the CPU, slowly.

    Returns:
        The rotated queries in bfloat16, and the new `k_pages` and `v_pages`.
    """
    require_triton()
    from pallas_kernels.rope_kernel import rope_and_write

    tokens, _, head_dim = q.shape
    pages, page_size, kv_heads, _ = k_pages.shape
    if head_dim & (head_dim - 1):
        raise ValueError(f"head size must be a power of 2, not {head_dim}")
    if cos is not None and sin is not None:
        for name, angles in (("cos", cos), ("sin", sin)):
            check_operand(name, angles, "float32", (tokens, min(cos.shape[-1], head_dim // 2)))
    for name, array, dtype, shape in (
        ("k", k, q.dtype, (tokens, kv_heads, head_dim)),
        ("v", v, q.dtype, (tokens, kv_heads, head_dim)),
        ("k_pages", k_pages, "bfloat16", (pages, page_size, kv_heads, head_dim)),
        ("v_pages", v_pages, "bfloat16", k_pages.shape),
        ("slots", slots, "int32", (tokens,)),
    ):
        check_operand(name, array, dtype, shape)
    # Where the three are slices of one product, XLA passes that product on as it is.
    heads = jnp.concatenate([part.reshape(tokens, -1) for part in (q, k, v)], axis=1)
    return rope_and_write(heads, cos, sin, k_pages, v_pages, slots, interpret)
