"""What a backend provides: attention, recurrence, the dense layers, and the choice of a token.

Shapes: T tokens of a flat batch, S requests, R rows of logits, V vocabulary, D head size.
Batches are padded to a bucket. Padding rows of an input may hold anything, NaN too, and those of
an output are unspecified; `live`, an int32 scalar, counts the leading rows that matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.formats import FLOATS, Quantised, WeightFormat
from jaxserve.ops.rotary import Rotary

LayerKV = Any
"""One layer's pages: a pytree, private to its backend, whose leaves all lead with the page axis."""


class PageShape(NamedTuple):
    tokens: int
    kv_heads: int
    head_dim: int


class RaggedBatch(NamedTuple):
    """Which request each token belongs to. Padding requests come last and have no tokens.

    Sequence i owns queries `query_starts[i]:query_starts[i + 1]`, the last of its `kv_lens[i]`
    tokens. Table entries and page slots past that length may hold anything.
    """

    page_table: Array  # int32[S, max_pages]
    kv_lens: Array  # int32[S]
    query_starts: Array  # int32[S + 1]


class AttentionOptions(NamedTuple):
    """How a query's products with the keys become the weights of the values."""

    scale: float
    window: int | None = None
    """Position p sees no key before p - window + 1."""
    causal: bool = True
    soft_cap: float | None = None
    sinks: Array | None = None
    """`[heads]`: each head's score for one more key, whose value is zero."""

    def scaled(self, products: Array) -> Array:
        scores = self.scale * products
        return self.soft_cap * jnp.tanh(scores / self.soft_cap) if self.soft_cap else scores


class AttentionOps(Protocol):
    @property
    def name(self) -> str: ...

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> LayerKV:
        """`dtype` may be int8 or float8_e4m3fn, which hold what `ops.quantize` gives."""

    def recut(self, kv: LayerKV, num_pages: int, page: PageShape) -> LayerKV:
        """The same memory as other pages, whose heads are a multiple of the allocated size."""

    def write_kv(self, kv: LayerKV, keys: Array, values: Array, slots: Array) -> LayerKV:
        """Store `[T, kv_heads, D]` in place at `slots`: page * page size + offset; -1 skips."""

    def rotate_and_write(
        self,
        kv: LayerKV,
        queries: Array,
        keys: Array,
        values: Array,
        rotary: Rotary | None,
        slots: Array,
    ) -> tuple[Array, LayerKV]:
        """The rotated queries, and the pages after `write_kv` of the rotated keys."""

    def attend(
        self, queries: Array, kv: LayerKV, batch: RaggedBatch, options: AttentionOptions
    ) -> Array:
        """For `[T, heads, D]`. Pages wholly before a request's first window may hold anything."""


class RowBatch(NamedTuple):
    """Each request's tokens in a flat batch, and its row of state. All are int32 `[S]`."""

    rows: Array
    starts: Array
    lengths: Array  # 0 for padding, whose other fields may hold anything
    kept: (
        Array  # how many of its tokens the stored matrices take in: 1 or more; the rest are drafts
    )
    positions: Array  # of its first token. At 0, whatever its row holds is ignored


class Writes(NamedTuple):
    """How each token changes a head's matrix: `M = exp(log_decay) * M + rate * outer(key, value)`.

    Under the delta rule, `value` first loses what the decayed matrix gives for `key`.
    """

    keys: Array  # [T, key heads, K]
    values: Array  # [T, heads, V]
    log_decays: Array  # float32[T, heads]
    rates: Array  # float32[T, heads]


class RecurrenceOps(Protocol):
    """All update float32 state in place, and leave the rows of other requests as they are."""

    @property
    def name(self) -> str: ...

    def convolve(
        self, windows: Array, x: Array, taps: Array, bias: Array | None, batch: RowBatch, silu: bool
    ) -> tuple[Array, Array]:
        """A causal convolution of each channel of `[T, C]`, by `[taps, C]` with the latest last.

        `windows`, `[rows, W, C]`, has the input of position p at p % W. `batch.starts` must rise.
        """

    def scan(
        self,
        matrices: Array,
        queries: Array,
        writes: Writes,
        batch: RowBatch,
        is_delta: bool,
        max_drafts: int,
    ) -> tuple[Array, Array]:
        """Each token's `query @ M` just after its write, `[T, heads, V]`, and the new matrices.

        Those are `[rows, heads, K, V]`. A request with drafts has at most `1 + max_drafts` tokens.
        """

    def save(
        self, pools: list[Array], states: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        """Writes the bits of that row of each state into those pages of each pool, end to end.

        A block that is out of range is skipped.
        """

    def restore(
        self, states: list[Array], pools: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        """Reads them back, unless the row is out of range."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeight:
    """One or more `[outputs, inputs]` matrices, fused and laid out as a backend wants them."""

    data: Array
    outputs: tuple[int, ...] = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})
    gated: bool = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    """Of the matrices that were packed."""
    format: WeightFormat = field(metadata={"static": True})
    scales: Any = None


class LowRank(NamedTuple):
    """A change to a product that each token chooses: LoRA's `x @ a.T @ b.T`."""

    factors: Any
    """Results of `pack_factors`, with each leaf stacked along a new first axis of slots."""
    slots: Array  # int32[T]; -1 for no change


class Routing(NamedTuple):
    """Which experts each token goes to, and how much each of them counts."""

    experts: Array  # int32[T, top_k], distinct within a row
    weights: Array  # float32[T, top_k]


class ClampedSwiGLU(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + 1)`, of a gate and an up that `limit` bounds."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "relu2"] | ClampedSwiGLU
"""GELU is its tanh approximation. Squared ReLU is only for experts that have no gate."""


class DenseOps(Protocol):
    """Everything that acts on each token alone. The residual stream and logits are float32;
    other activations have the type that the backend prefers, and any float type is taken."""

    @property
    def name(self) -> str: ...

    @property
    def float32_products(self) -> bool:
        """Whether a product joins the residual stream unrounded."""

    def pack(
        self,
        *matrices: Array,
        gated: bool = False,
        format: WeightFormat = FLOATS,
        across: str | None = None,
    ) -> PackedWeight:
        """Fuse matrices that share an input. A gated pair is (gate, up). Can be jitted and vmapped.

        `across` is for the format's `encode`.
        """

    def pack_quantised(self, *matrices: Quantised, gated: bool = False) -> PackedWeight:
        """The same, for matrices that are rounded already, and to one format."""

    def unpack(self, weight: PackedWeight) -> tuple[Array, ...]: ...

    def pack_factors(self, pairs: Sequence[tuple[Array, Array]], gated: bool = False) -> Any:
        """One adapter's `[rank, inputs]` and `[outputs, rank]` for each fused matrix.

        For experts, each has a first axis of those.
        """

    def embed(self, token_ids: Array, weight: PackedWeight) -> Array:
        """Rows of a packed matrix, so that tied embeddings are stored once."""

    def rms_norm(
        self, x: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> Array:
        """Multiplies by `offset + scale`, added in float32."""

    def add_rms_norm(
        self, x: Array, update: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> tuple[Array, Array]:
        """`x + update` in float32, and its `rms_norm`."""

    def rotate(self, x: Array, cos: Array, sin: Array, live: Array) -> Array:
        """RoPE on `[T, heads, D]` by float32 `[T, P]`: each dimension i < P turns with i + P."""

    def linear(
        self, x: Array, weight: PackedWeight, live: Array, low_rank: LowRank | None = None
    ) -> tuple[Array, ...]:
        """`x @ matrix.T` for each of the packed matrices."""

    def gated_linear(
        self,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
        activation: Activation = "silu",
    ) -> Array:
        """`activation(x @ gate.T) * (x @ up.T)`."""

    def add_linear(
        self,
        residual: Array,
        x: Array,
        weight: PackedWeight,
        live: Array,
        low_rank: LowRank | None = None,
    ) -> Array: ...

    def add_experts(
        self,
        residual: Array,
        x: Array,
        routing: Routing,
        gate_up: PackedWeight,
        down: PackedWeight,
        live: Array,
        activation: Activation = "silu",
        biases: Sequence[Array] = (),
        low_ranks: tuple[LowRank | None, LowRank | None] = (None, None),
    ) -> Array:
        """Adds each token's gated MLPs, weighted.

        The weights are `jax.vmap(pack)`'s, with a first axis of experts. `biases` are the gate's
        and the up's, `[experts, size]`, and `low_ranks` change the two products.
        """

    def logits(self, x: Array, weight: PackedWeight, live: Array) -> Array: ...


class Truncation(NamedTuple):
    """Per-row limits on the candidates, applied in this order. Each is an `[R]` array."""

    min_p: Array  # 0 is off
    top_k: Array  # 0 is off; ties at the k-th value all stay
    top_p: Array  # 1 is off; a share of what the other two leave


class Summary(NamedTuple):
    """What logprobs need of each row of logits."""

    log_normalizer: Array  # float32[R]: the row's `logsumexp`
    num_higher: Array  # int32[R]: how many logits exceed the chosen token's
    chosen: Array  # float32[R]: that token's logit
    top_logits: Array  # float32[R, k], from the highest down
    top_ids: Array  # int32[R, k]; ties go to the lower id


class ChoiceOps(Protocol):
    """From float32 logits `[R, V]`, which may hold -inf, to tokens. Temperature 0 is greedy."""

    @property
    def name(self) -> str: ...

    def cutoff(self, logits: Array, temperature: Array, limits: Truncation, live: Array) -> Array:
        """Per row, a value that exactly the surviving logits reach. The best always survives."""

    def draw(
        self, logits: Array, temperature: Array, cutoff: Array, keys: Array, live: Array
    ) -> Array:
        """The first argmax of `logit + temperature * noise.gumbel(key)` among the survivors.

        Every row gives an id within the vocabulary, whatever it holds.
        """

    def summarize(self, logits: Array, token_ids: Array, k: int, is_wanted: Array) -> Summary:
        """For a chosen token of each row. The results of unwanted rows are unspecified."""

    def verify(
        self,
        logits: Array,
        temperature: Array,
        cutoff: Array,
        keys: Array,
        drafts: Array,
        live: Array,
    ) -> tuple[Array, Array]:
        """`draw`'s tokens, and for each row how many in a row equal their `drafts` from it on.

        A request's rows are consecutive, and its last has the draft -1, as padding rows do. So its
        first row holds its accepted length. Plain sampling is the case with no drafts.
        """
