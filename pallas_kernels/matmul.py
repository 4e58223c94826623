"""The entry points of the matmul kernel. They import their backend when called."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.attention import require_triton
from pallas_kernels.card import target_card
from pallas_kernels.codes import CODE_BITS, ENTRY_TYPES, Groups
from pallas_kernels.problem import check_operand


def triton_matmul(
    x: Array,
    weights: Array,
    scales: Array | None = None,
    *,
    groups: Groups | None = None,
    dtype: DTypeLike = jnp.float32,
    interpret: bool = False,
) -> Array:
    """`x @ weights.T * scales`: `triton_expert_matmul` with one tile and one expert."""
    first, one = jnp.zeros(1, jnp.int32), jnp.int32(1)
    x, weights, scales, groups = jax.tree.map(lambda own: own[None], (x, weights, scales, groups))
    return triton_expert_matmul(
        x, weights, scales, first, one, groups=groups, dtype=dtype, interpret=interpret
    )[0]


def triton_expert_matmul(
    tiles: Array,
    weights: Array,
    scales: Array | None,
    experts: Array,
    used: Array,
    *,
    groups: Groups | None = None,
    dtype: DTypeLike = jnp.float32,
    interpret: bool = False,
) -> Array:
    """Multiply each tile of rows by its own expert's matrix, summing in float32.

    Args:
        tiles: bfloat16 `[T, height, inputs]`. Any sizes work.
        weights: bfloat16 or int8 `[E, outputs, inputs]`, or with `groups` int32 words.
        scales: if given, float32 `[E, outputs]`, the factor of each output.
        experts: int32 `[T]`, each tile's expert.
        used: an int32 scalar. Tiles from here on are not read, and their results are unspecified.
        groups: how to read words, as `codes` describes.
        dtype: of the result.
        interpret: run on the CPU, slowly.

    Returns:
        `[T, height, outputs]`.
    """
    require_triton()
    from pallas_kernels.matmul_kernel import multiply

    if tiles.ndim != 3 or weights.ndim != 3 or 0 in (tiles.size, weights.size):
        raise ValueError(f"tiles {tiles.shape} and weights {weights.shape} need 3 non-empty axes")
    weight_dtype = "int8" if weights.dtype == jnp.int8 else "bfloat16"
    inputs = weights.shape[2]
    if groups:
        weight_dtype, inputs = "int32", tiles.shape[2]
        _check_groups(groups, weights.shape, inputs)
    for name, array, needed, shape in (
        ("tiles", tiles, "bfloat16", (*tiles.shape[:2], inputs)),
        ("weights", weights, weight_dtype, weights.shape),
        ("scales", scales, "float32", weights.shape[:2]),
        ("experts", experts, "int32", tiles.shape[:1]),
        ("used", jnp.asarray(used), "int32", ()),
    ):
        if array is not None and (array.dtype != needed or array.shape != shape):
            raise ValueError(f"{name} must be {needed} {shape}, not {array.dtype} {array.shape}")
    if weight_dtype == "int8" and 2**31 < weights.size <= 2**32:
        raise ValueError("Pallas's offsets would wrap in int8 weights of between 2 and 4 GiB")
    has_fp8 = target_card(interpret).has_fp8
    return multiply(
        tiles, weights, scales, groups, experts, used, jnp.dtype(dtype), has_fp8, interpret
    )


def _check_groups(groups: Groups, words: tuple[int, ...], inputs: int) -> None:
    if groups.code not in CODE_BITS or words[2] != -(-inputs * CODE_BITS[groups.code] // 32):
        raise ValueError(f"{words[2]} words don't hold {inputs} codes of type {groups.code}")
    count = groups.entries.shape[-1] if groups.index is not None else -(-inputs // groups.size)
    check_operand("groups.entries", groups.entries, ENTRY_TYPES[groups.code], (*words[:2], count))
    if groups.balance is not None:
        check_operand("groups.balance", groups.balance, "float32", (words[0], inputs))
    if groups.index is not None:
        check_operand("groups.index", groups.index, "int32", (words[0], inputs))
