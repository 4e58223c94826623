"""The trainer's attention, against a softmax over every pair of tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.layers import dense_attention
from jaxserve.layers.dense_attention import DenseAttend
from jaxserve.ops.interface import AttentionOptions

LENGTH = 43
PADDED = [[0] * 5 + [1] * 30 + [0] * 8, [0] * 42 + [1], [1] * 43]  # 0 is padding.
PACKED = [[1] * 20 + [2] + [3] * 19 + [0] * 3, [1] * 43, [0] * 43]


@pytest.mark.parametrize(
    ("segments", "window", "implementation"),
    [(PACKED, None, None), (PADDED, 7, None), (PADDED, 7, "xla"), (PACKED, None, "xla")],
)
def test_results_and_gradients(segments, window, implementation, monkeypatch):
    monkeypatch.setattr(dense_attention, "_QUERIES_AT_ONCE", 4)
    monkeypatch.setattr(dense_attention, "fused_implementation", lambda *_: implementation)
    segments, rng = np.array(segments), np.random.default_rng(0)
    distance = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    is_text = segments > 0
    earlier = (segments[:, :, None] == segments[:, None]) & is_text[:, None] & (distance > 0)
    visible = (earlier | (distance == 0)) & (distance < (window or LENGTH))
    heads = [rng.standard_normal((3, LENGTH, count, 8), np.float32) for count in (4, 2, 2)]

    def ours(*heads):
        queries, *new = (x.reshape(3 * LENGTH, -1, 8) for x in heads)
        attend = DenseAttend(jnp.asarray(earlier.sum(axis=2)), jnp.asarray(is_text))
        return attend(None, queries, new, None, AttentionOptions(0.3, window))[0]

    def plain(queries, keys, values):
        scores = 0.3 * jnp.einsum("bqhd,bkhd->bhqk", queries, keys.repeat(2, axis=2))
        weights = jax.nn.softmax(scores, where=visible[:, None])
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values.repeat(2, axis=2))

    def of_text(attend):
        def loss(heads):
            result = attend(*heads).reshape(heads[0].shape) * is_text[..., None, None]
            return jnp.sin(result).sum(), result

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(heads))

    for found, expected in zip(of_text(ours), of_text(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
