import jax
import jax.numpy as jnp

from pallas_kernels.problem import Operands


def operand_shapes(
    tokens=256, q_heads=32, kv_heads=8, head_dim=128, page=16, requests=64, dtype="bfloat16"
):
    """By default, a step of Llama-3.1-8B."""
    pages = jax.ShapeDtypeStruct((4096, page, kv_heads, head_dim), dtype)
    scales = jax.ShapeDtypeStruct((4096, kv_heads, page), jnp.float32)
    return Operands(
        q=jax.ShapeDtypeStruct((tokens, q_heads, head_dim), jnp.bfloat16),
        k_pages=pages,
        v_pages=pages,
        page_table=jax.ShapeDtypeStruct((requests, 512), jnp.int32),
        kv_lens=jax.ShapeDtypeStruct((requests,), jnp.int32),
        query_starts=jax.ShapeDtypeStruct((requests + 1,), jnp.int32),
        kv_scales=(scales, scales) if dtype == "int8" else None,
    )
