"""The entry point of the gated recurrence. It imports its backend when called."""

from jax import Array

from pallas_kernels.attention import require_triton
from pallas_kernels.problem import check_operand

_SIZES = (16, 32, 64, 128, 256)


def triton_recurrence(
    matrices: Array,
    q: Array,
    k: Array,
    v: Array,
    log_decays: Array,
    rates: Array,
    requests: Array,
    *,
    is_delta: bool,
    most_short: int = 1,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Gated DeltaNet's recurrence, or Mamba-2's, over a ragged batch. `delta_rule` has the rule.

    Args:
        matrices: float32 `[rows, heads, K, V]`. It is updated in place if it is donated.
        q: `[T, key_heads, K]` of any float type. Consecutive heads share a key head.
        k: like `q`.
        v: `[T, heads, V]` of any float type.
        log_decays: float32 `[T, heads]`.
        rates: like `log_decays`.
        requests: int32 `[S, 5]`: each one's row, first token, number of tokens, how many of
            those its stored matrices take in, and first position. With no tokens it is padding,
            and at position 0 its row is ignored.
        is_delta: whether the delta rule applies.
        most_short: requests of up to this many tokens go one token at a time, and longer ones
            in chunks. Only the former may take in fewer than all.
        interpret: run on the CPU, slowly.

    Returns:
        `[T, heads, V]` in the type of `v`, whose padding is unspecified, and the new `matrices`.
    """
    require_triton()
    from pallas_kernels.recurrence_kernel import recur

    (_, heads, key_dim, value_dim), (tokens, key_heads, _) = matrices.shape, q.shape
    if key_dim not in _SIZES or value_dim not in _SIZES or heads % key_heads:
        raise ValueError(
            f"K and V must be among {_SIZES}, and heads must share key heads equally, "
            f"not {key_dim}, {value_dim}, and {heads} over {key_heads}"
        )
    for name, array, dtype, shape in (
        ("matrices", matrices, "float32", matrices.shape),
        ("q", q, q.dtype, (tokens, key_heads, key_dim)),
        ("k", k, k.dtype, q.shape),
        ("v", v, v.dtype, (tokens, heads, value_dim)),
        ("log_decays", log_decays, "float32", (tokens, heads)),
        ("rates", rates, "float32", (tokens, heads)),
        ("requests", requests, "int32", (len(requests), 5)),
    ):
        check_operand(name, array, dtype, shape)
    return recur(matrices, (q, k, v, log_decays, rates), requests, is_delta, most_short, interpret)
