"""The entry points of the kernels that read logits. Each imports its backend when called."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import require_triton
from pallas_kernels.problem import check_operand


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

    _check_rows(logits, temperature=(temperature, "float32"), cutoff=(cutoff, "float32"))
    check_operand("keys", keys, "uint32", (len(logits), 2))
    check_operand("drafts", drafts, "int32", (len(logits),))
    check_operand("live", jnp.asarray(live), "int32", ())
    return verify(logits, temperature, cutoff, keys, drafts, live, interpret)


def triton_cutoff(
    logits: Array,
    temperature: Array,
    min_p: Array,
    top_k: Array,
    top_p: Array,
    live: Array,
    *,
    interpret: bool = False,
) -> Array:
    """Find, for each row, a value that exactly the logits which survive three limits reach.

    The limits apply in the order of the arguments. The best logit always survives, and so do all
    that tie with a survivor. A row that is greedy, padding or under no limit is not read.

    Args:
        logits: float32 `[R, V]`, which may hold -inf.
        temperature: float32 `[R]`. 0 is greedy.
        min_p: float32 `[R]`, a share of the best token's probability. 0 is off.
        top_k: int32 `[R]`. 0 is off.
        top_p: float32 `[R]`, a share of what the other two leave. 1 is off.
        live: an int32 scalar. Rows from here on are padding.
        interpret: run on the CPU, slowly.

    Returns:
        float32 `[R]`, for `triton_verify`.
    """
    require_triton()
    from pallas_kernels.cutoff_kernel import find_cutoffs

    _check_rows(
        logits,
        temperature=(temperature, "float32"),
        min_p=(min_p, "float32"),
        top_k=(top_k, "int32"),
        top_p=(top_p, "float32"),
    )
    check_operand("live", jnp.asarray(live), "int32", ())
    return find_cutoffs(logits, temperature, min_p, top_k, top_p, live, interpret)


def triton_summary(
    logits: Array, token_ids: Array, is_wanted: Array, *, span: int, interpret: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Read each wanted row once, for its logprobs. The other rows' results are unspecified.

    Args:
        logits: float32 `[R, V]`, which may hold -inf.
        token_ids: int32 `[R]`, the token that is to be ranked.
        is_wanted: bool `[R]`.
        span: a power of 2.
        interpret: run on the CPU, slowly.

    Returns:
        The highest of each `span` consecutive logits, float32 `[R, ceil(V / span)]`; each row's
        `logsumexp`; how many of its logits exceed its token's; and that logit.
    """
    require_triton()
    from pallas_kernels.summary_kernel import summarize_spans

    _check_rows(logits, token_ids=(token_ids, "int32"), is_wanted=(is_wanted, "bool"))
    return summarize_spans(logits, token_ids, is_wanted, span, interpret)


def _check_rows(logits: Array, **columns: tuple[Array, str]) -> None:
    if logits.ndim != 2 or logits.size == 0:
        raise ValueError(f"logits must have 2 non-empty axes, not shape {logits.shape}")
    check_operand("logits", logits, "float32", logits.shape)
    for name, (column, dtype) in columns.items():
        check_operand(name, column, dtype, (len(logits),))
