"""The entry point of the verify kernel. It imports its backend when called."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import require_triton


def triton_verify(
    logits: Array,
    temperature: Array,
    cutoff: Array,
    keys: Array,
    drafts: Array,
    live: Array,
    *,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Draw a token for each row, and count how far the draws agree with drafts.

    A row's token is the first argmax of `logit + temperature * noise` among the logits that reach
    its cut-off. Every row gives an id within the vocabulary, whatever it holds.

    Args:
        logits: float32 `[R, V]`, which may hold -inf.
        temperature: float32 `[R]`. 0 is greedy.
        cutoff: float32 `[R]`. -inf keeps every token.
        keys: uint32 `[R, 2]`, from which each row's Gumbel noise is hashed.
        drafts: int32 `[R]`, the token expected of each row, or -1 for none.
        live: an int32 scalar. Rows from here on are padding, and their logits are not read.
        interpret: run on the CPU, slowly.

    Returns:
        The tokens, and for each row how many in a row equal their drafts from it on: int32 `[R]`.
    """
    require_triton()
    from pallas_kernels.verify_kernel import verify

    if logits.ndim != 2 or logits.size == 0:
        raise ValueError(f"logits must have 2 non-empty axes, not shape {logits.shape}")
    rows = logits.shape[0]
    for name, array, dtype, shape in (
        ("logits", logits, "float32", logits.shape),
        ("temperature", temperature, "float32", (rows,)),
        ("cutoff", cutoff, "float32", (rows,)),
        ("keys", keys, "uint32", (rows, 2)),
        ("drafts", drafts, "int32", (rows,)),
        ("live", jnp.asarray(live), "int32", ()),
    ):
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(f"{name} must be {dtype} {shape}, not {array.dtype} {array.shape}")
    return verify(logits, temperature, cutoff, keys, drafts, live, interpret)
