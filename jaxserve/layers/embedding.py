"""A decoder's two ends. On several devices, each has a part of the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.parameter import OUTPUTS, Parameter
from jaxserve.layers.residual import AXIS

HEAD_TENSOR = "lm_head.weight"


class Table(Linear):
    """A matrix with a row for each token of the vocabulary."""

    def __init__(self, name: str, tensor: str, vocab_size: int, width: int) -> None:
        shape = vocab_size, width
        super().__init__(
            Parameter(name, tensor, shape, OUTPUTS, may_be_quantised=True, is_table=True)
        )

    def rows(self, token_ids: Array) -> Array:
        """float32 `[T, width]`."""
        if self.num_shards == 1:
            return self.ops.embed(token_ids, self.weight)
        owners, rows = jnp.divmod(token_ids, self.weight.outputs[0])
        is_own = (owners == lax.axis_index(AXIS))[:, None]
        return lax.psum(jnp.where(is_own, self.ops.embed(rows, self.weight), 0), AXIS)


class LogitScaling(NamedTuple):
    """What happens to the head's products."""

    divisor: float = 1
    soft_cap: float | None = None

    def __call__(self, logits: Array) -> Array:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return self.soft_cap * jnp.tanh(logits / self.soft_cap) if self.soft_cap else logits


class EmbeddingAndHead(nnx.Module):
    """From token ids to the residual stream, and from there to logits.

    Args:
        vocab_size: the rows of each matrix.
        width: that of the stream.
        norm: the one before the head.
        is_tied: whether the head is the embedding's matrix.
        input_scale: what the stream starts as a multiple of the embedding.
        logit_scaling: applied last.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        norm: RMSNorm,
        is_tied: bool,
        input_scale: float = 1,
        logit_scaling: LogitScaling = LogitScaling(),  # noqa: B008  It is immutable.
    ) -> None:
        self.vocab_size, self.input_scale = vocab_size, input_scale
        self.logit_scaling = logit_scaling
        self.embedding = Table("embedding", "embed_tokens.weight", vocab_size, width)
        self.norm = norm
        self.untied = nnx.data(None if is_tied else Table("head", HEAD_TENSOR, vocab_size, width))

    def embed(self, token_ids: Array) -> Array:
        """float32 `[T, H]`, before `input_scale`."""
        return self.embedding.rows(token_ids)

    def side_inputs(self, token_ids: Array, stream: Array, live: Array) -> Sequence[Array]:
        """Each block's `ForwardContext.side_input`, in a family that has them."""
        return ()

    def activation_bytes(self) -> int:
        """What those take for one token."""
        return 0

    @jax.named_scope("logits")
    def head(self, hidden: Array, live: Array) -> Array:
        """float32 `[T, vocabulary]`, from the last block's output."""
        return self.logits(self.norm(hidden, live), live)

    def logits(self, normed: Array, live: Array) -> Array:
        """Every device gets them all and draws the same tokens, so no token is ever sent."""
        own = self.logit_scaling((self.untied or self.embedding).in_float32(normed, live))
        if self.embedding.num_shards == 1:
            return own
        return lax.all_gather(own, AXIS, axis=1, tiled=True)[:, : self.vocab_size]
