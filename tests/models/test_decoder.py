"""The decoder with no engine around it: one whole sequence, and dense attention."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.dense_attention import DenseAttend
from jaxserve.models.registry import read_spec
from jaxserve.ops.xla import XlaDense
from jaxserve.runner.mesh import choose_mesh
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.loading import load_decoder
from tests.reference import TINY_CASES
from tests.tiny_model import CONFIG, write_tiny_model

SPEC = read_spec(CONFIG)
CASE = TINY_CASES["length_90"]


def load(checkpoint, seed=0):
    reader = checkpoint and checkpoint.read
    return load_decoder(SPEC, reader, XlaDense(), np.dtype(np.float32), choose_mesh(1), seed)


@nnx.jit
def logprobs(decoder):
    token_ids = jnp.array(CASE.prompt_token_ids)
    live, no_kv = jnp.int32(len(token_ids)), [None] * SPEC.num_layers
    positions = jnp.arange(len(token_ids))
    context = ForwardContext(DenseAttend(positions[None]), positions, live)
    hidden = decoder(token_ids, no_kv, context).hidden
    return jax.nn.log_softmax(decoder.ends.head(hidden, live))


def test_it_computes_what_transformers_does(tmp_path):
    result = np.asarray(logprobs(load(Checkpoint(write_tiny_model(tmp_path), SPEC))))
    scored = result[range(len(result) - 1), CASE.prompt_token_ids[1:]]
    np.testing.assert_allclose(scored, CASE.prompt_logprobs, rtol=0, atol=1e-3)


def test_dummy_weights_follow_the_seed_and_give_usable_logits():
    first, again, other = (np.asarray(logprobs(load(None, seed))) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert 0.5 < first.std() < 2
