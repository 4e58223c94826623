"""The arrays of one attention call, and what is known of it before it runs."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

HEAD_DIMS = (64, 128, 256, 512)
MOSAIC_MAX_HEAD_DIM = 256  # A warpgroup's registers hold no more of 64 rows' sums.
PAGE_SIZES = (16, 32, 64)
MAX_GROUP = 64
PAGE_DTYPES = ("bfloat16", "float8_e4m3fn", "int8")


class Operands(NamedTuple):
    q: Array
    k_pages: Array
    v_pages: Array
    page_table: Array
    kv_lens: Array
    query_starts: Array
    kv_scales: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Problem:
    tokens: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    page_size: int
    scale: float
    window: int | None
    causal: bool
    page_dtype: DTypeLike = jnp.bfloat16
    soft_cap: float | None = None

    @classmethod
    def of(
        cls,
        operands: Operands,
        scale: float,
        window: int | None,
        causal: bool,
        soft_cap: float | None = None,
    ) -> Self:
        """Describe a call, or refuse it with a ValueError."""
        _check_types(operands)
        _check_shapes(operands)
        _check_scales(operands)
        if not scale > 0:
            raise ValueError(f"scale must be positive, not {scale}")
        if soft_cap is not None and not soft_cap > 0:
            raise ValueError(f"soft_cap must be positive, not {soft_cap}")
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        tokens, q_heads, head_dim = operands.q.shape
        _, page_size, kv_heads, _ = operands.k_pages.shape
        if window is not None and window >= operands.page_table.shape[1] * page_size:
            window = None  # It hides nothing, and could overflow the mask's int32 arithmetic.
        sizes = tokens, kv_heads, q_heads // kv_heads, head_dim, page_size
        return cls(*sizes, float(scale), window, causal, operands.k_pages.dtype, soft_cap)

    @property
    def q_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def quantised(self) -> bool:
        return self.page_dtype != jnp.bfloat16

    @property
    def log2_scale(self) -> float:
        """The scale for a softmax in base 2, which is the exponential that the hardware has."""
        return self.scale * math.log2(math.e)

    def capped(self, scores: Array) -> Array:
        """They stay unscaled."""
        if self.soft_cap is None:
            return scores
        return jnp.tanh(scores * (self.scale / self.soft_cap)) * (self.soft_cap / self.scale)

    def sinks_by_row(self, sinks: Array, rows: int) -> Array:
        """`[kv_heads, rows]`, in base 2, for tiles of that height."""
        check_operand("sinks", sinks, sinks.dtype, (self.q_heads,))
        by_group = sinks.astype(jnp.float32).reshape(self.kv_heads, -1) * math.log2(math.e)
        return jnp.tile(by_group, (1, -(-rows // self.group)))[:, :rows]

    def tokens_in(self, rows: int) -> int:
        """How many tokens fit in a tile whose rows are (token, query head of one group) pairs."""
        return min(rows // self.group, self.tokens)

    def visible(self, position: Array, key: Array, kv_end: Array) -> Array:
        """Whether the query at `position` sees `key`."""
        seen = key <= position if self.causal else key < kv_end
        if self.window is not None:
            seen &= key > position - self.window
        return seen


def check_operand(name: str, array: Array, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """A kernel trusts its operands' types and shapes."""
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"{name} must be {dtype} {shape}, not {array.dtype} {array.shape}")


def _check_types(operands: Operands) -> None:
    if (page_dtype := operands.k_pages.dtype.name) not in PAGE_DTYPES:
        raise ValueError(f"k_pages must be one of {PAGE_DTYPES}, not {page_dtype}")
    for name, rank, dtype in (
        ("q", 3, "bfloat16"),
        ("k_pages", 4, page_dtype),
        ("v_pages", 4, page_dtype),
        ("page_table", 2, "int32"),
        ("kv_lens", 1, "int32"),
        ("query_starts", 1, "int32"),
    ):
        array = getattr(operands, name)
        if array.dtype != dtype:
            raise ValueError(f"{name} must be {dtype}, not {array.dtype}")
        if array.ndim != rank or array.size == 0:
            raise ValueError(f"{name} must have {rank} non-empty axes, not shape {array.shape}")


def _check_shapes(operands: Operands) -> None:
    q, k_pages, v_pages, page_table, kv_lens, query_starts = (x.shape for x in operands[:6])
    _, q_heads, head_dim = q
    _, page_size, kv_heads, _ = k_pages
    if k_pages != v_pages or k_pages[-1] != head_dim:
        raise ValueError(f"k_pages {k_pages} and v_pages {v_pages} must match each other and q {q}")
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"head size must be one of {HEAD_DIMS}, not {head_dim}")
    if page_size not in PAGE_SIZES:
        raise ValueError(f"page size must be one of {PAGE_SIZES}, not {page_size}")
    if q_heads % kv_heads or q_heads > MAX_GROUP * kv_heads:
        raise ValueError(
            f"{q_heads} query heads must share {kv_heads} KV heads "
            f"in equal groups of at most {MAX_GROUP}"
        )
    requests = page_table[0]
    if kv_lens != (requests,) or query_starts != (requests + 1,):
        raise ValueError(
            f"a page_table of {requests} requests needs kv_lens of {requests} and query_starts of "
            f"{requests + 1}, not {kv_lens[0]} and {query_starts[0]}"
        )


def _check_scales(operands: Operands) -> None:
    pages, page_size, kv_heads, _ = operands.k_pages.shape
    dtype = operands.k_pages.dtype
    if operands.kv_scales and operands.kv_scales[0].ndim == 3:  # Any further heads are unused.
        kv_heads = max(kv_heads, operands.kv_scales[0].shape[1])
    needed = 2 * [("float32", (pages, kv_heads, page_size))] if dtype == jnp.int8 else []
    given = [(scales.dtype.name, scales.shape) for scales in operands.kv_scales or ()]
    if given != needed:
        raise ValueError(f"{dtype} pages need kv_scales of {needed or None}, not {given or None}")
