"""`token_logprobs` and `forward`, on models that no engine holds."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks.gpu import trainer_memory
from jaxserve.engine.trainer_forward import forward, token_logprobs
from jaxserve.errors import RequestError
from jaxserve.models.registry import read_spec
from jaxserve.weights.layout import whole
from jaxserve.weights.params import check_params
from tests.deviceless import require_cuda_compiler
from tests.narrowed_families import CONFIGS
from tests.tiny_families import FAMILIES
from tests.tiny_model import CONFIG, tiny_tensors

IDS = np.random.default_rng(0).integers(3, 100, (1, 12))


def model(**changes):
    """Its spec, and its parameters under names such as `layers.0.query`."""
    spec = read_spec(config := CONFIG | changes)
    flat = check_params(tiny_tensors(config), spec)
    return spec, {name: whole(own, np).astype(np.float32) for name, own in flat.items()}


def test_packed_and_padded_sequences_score_as_they_do_alone():
    spec, params = model()
    long = np.random.default_rng(1).integers(3, 100, 600)  # Past a block of queries, and of logits.
    packed = np.concatenate([[-100] * 3, long, IDS[0]])[None]
    segments = np.repeat([0, 0, 1], [3, 600, 12])[None]
    found = token_logprobs(spec, params, packed, packed >= 0, segment_ids=segments)[0]
    np.testing.assert_allclose(found[-11:], token_logprobs(spec, params, IDS)[0], atol=1e-4)
    assert not found[:3].any() and found[-12] == 0 and (found[3:-12] < 0).all()


def test_padding_between_a_prompt_and_its_reply_is_skipped():
    (spec, params), mask = model(), np.repeat([[0, 1, 0, 1, 0]], [1, 5, 3, 7, 2], axis=1) > 0
    padded = np.full(mask.shape, -100)
    padded[mask] = IDS[0]
    found = np.pad(token_logprobs(spec, params, padded, mask), ((0, 0), (1, 0)))
    np.testing.assert_allclose(found[mask][1:], token_logprobs(spec, params, IDS)[0], atol=1e-4)
    assert not found[~mask].any() and found[mask][0] == 0
    given, plain = (forward(spec, params, *own, [1]) for own in ((padded, mask), (IDS, None)))
    for own, expected in zip(*map(jax.tree.leaves, (given, plain)), strict=True):
        np.testing.assert_allclose(own[mask], expected[0], atol=1e-4)


def test_forward_numbers_states_as_transformers_does_and_agrees_at_a_temperature():
    spec, params = model()
    logits, states = forward(spec, params, IDS, None, [0, 1, -1, spec.num_layers])
    np.testing.assert_array_equal(states[0], params["embedding"][IDS])
    np.testing.assert_array_equal(states[-1], states[spec.num_layers])
    head = params.get("head", params["embedding"])
    np.testing.assert_allclose(states[-1] @ head.T, logits, atol=1e-4)
    expected = jax.nn.log_softmax(logits[0] / 0.7)[np.arange(11), IDS[0, 1:]]
    found = token_logprobs(spec, params, IDS, temperature=0.7)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("family", "matrix"), [("qwen2", "down"), ("qwen3_moe", "expert_up")])
def test_an_adapter_has_the_value_and_the_gradient_of_merged_weights(family, matrix):
    (spec, params), rng, adapter = model(**FAMILIES[family]), np.random.default_rng(0), {}
    for name, rank in (("layers.0.query", 2), ("layers.0.value", 3), (f"layers.0.{matrix}", 2)):
        *experts, outputs, inputs = params[name].shape
        shapes = {"lora_A": (*experts, rank, inputs), "lora_B": (*experts, outputs, rank)}
        adapter[name] = {key: rng.normal(0, 0.2, own).astype("f4") for key, own in shapes.items()}

    def apart(adapter):
        return token_logprobs(spec, params, IDS, adapter=adapter).sum()

    def merged(adapter):
        changed = {key: params[key] + own["lora_B"] @ own["lora_A"] for key, own in adapter.items()}
        return token_logprobs(spec, params | changed, IDS).sum()

    found, expected = (jax.jit(jax.value_and_grad(loss))(adapter) for loss in (apart, merged))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3), found, expected)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_gradient_keeps_at_most_four_vectors_for_a_token_and_layer(family):
    spec = read_spec(CONFIGS[family])
    params = shapes_of(spec, jnp.float32)

    def kept(length):
        def residuals(params, ids):
            return jax.vjp(lambda params: token_logprobs(spec, params, ids, ids), params)[1]

        arrays = jax.eval_shape(residuals, params, Shape((1, length), jnp.int32))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))

    vector_bytes = 4 * params["final_norm"].size
    assert kept(4096) - kept(2048) <= 2048 * spec.num_layers * 4 * vector_bytes


def shapes_of(spec, dtype):
    return {name: Shape(shape, dtype) for name, shape in spec.parameter_shapes().items()}


def test_a_gradient_pays_for_the_experts_that_are_routed_to_and_no_others():
    def operations(experts):
        changes = {"num_experts": experts, "moe_intermediate_size": 4096, "num_hidden_layers": 1}
        spec = read_spec(CONFIG | FAMILIES["qwen3_moe"] | changes)
        gradient = jax.jit(jax.grad(lambda params, ids: token_logprobs(spec, params, ids).sum()))
        lowered = gradient.lower(shapes_of(spec, jnp.float32), Shape((1, 2048), jnp.int32))
        return lowered.cost_analysis()["flops"]

    assert operations(64) < 1.25 * operations(8)


@pytest.mark.slow
@pytest.mark.optimised
def test_on_an_h100_a_layer_of_the_8b_shape_needs_no_room_for_all_scores_or_logits():
    require_cuda_compiler()
    memory = trainer_memory.lora_gradient(layers=1, length=8192)
    assert memory.temporaries < 8192 * 8192 * 32 * 4 / 2  # Half of its scores, or all its logits.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"temperature": 0}, "temperature must be a positive"),
        ({"segment_ids": IDS[:, 1:]}, "segment_ids must have shape"),
        ({"adapter": {"layers.0.query.lora_A": np.ones((2, 3))}}, "adapter has only one"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(RequestError, match=cause):
        token_logprobs(*model(), IDS, **arguments)
