"""A decoder's two ends. On several devices, each has a part of the vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.parameter import OUTPUTS, Parameter
from jaxserve.layers.residual import AXIS

HEAD_TENSOR = "lm_head.weight"


class EmbeddingAndHead(nnx.Module):
    """From token ids to the residual stream, and from there to logits.

    Args:
        vocab_size: the rows of each matrix.
        width: that of the stream.
        norm: the one before the head.
        is_tied: whether the head is the embedding's matrix.
        input_scale: what the stream starts as a multiple of the embedding.
    """

    def __init__(
        self, vocab_size: int, width: int, norm: RMSNorm, is_tied: bool, input_scale: float = 1
    ) -> None:
        def table(name: str, tensor: str) -> Linear:
            shape = vocab_size, width
            return Linear(Parameter(name, tensor, shape, OUTPUTS, may_be_quantised=True))

        self.vocab_size, self.input_scale = vocab_size, input_scale
        self.embedding = table("embedding", "embed_tokens.weight")
        self.norm = norm
        self.untied = nnx.data(None if is_tied else table("head", HEAD_TENSOR))

    def embed(self, token_ids: Array) -> Array:
        """float32 `[T, H]`, before `input_scale`."""
        ops, table = self.embedding.ops, self.embedding.weight
        if self.embedding.num_shards == 1:
            return ops.embed(token_ids, table)
        owners, rows = jnp.divmod(token_ids, table.outputs[0])
        is_own = (owners == lax.axis_index(AXIS))[:, None]
        return lax.psum(jnp.where(is_own, ops.embed(rows, table), 0), AXIS)

    @jax.named_scope("logits")
    def head(self, hidden: Array, live: Array) -> Array:
        """float32 `[T, vocabulary]`, from the last block's output."""
        return self.logits(self.norm(hidden, live), live)

    def logits(self, normed: Array, live: Array) -> Array:
        """Every device gets them all and draws the same tokens, so no token is ever sent."""
        own = (self.untied or self.embedding).in_float32(normed, live)
        if self.embedding.num_shards == 1:
            return own
        return lax.all_gather(own, AXIS, axis=1, tiled=True)[:, : self.vocab_size]
