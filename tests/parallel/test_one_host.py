"""Tensor parallelism, on the four simulated devices that every test has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from jaxserve import LLM, LoRARequest, SamplingParams
from jaxserve.layers.residual import AXIS
from jaxserve.weights import loading
from jaxserve.weights.params import as_tensors
from jaxserve.weights.sharding import on_each_device
from tests import test_feature_pairs as pairs
from tests.engine.helpers import counting_compiles, generate, greedy, prompt
from tests.needs import slow
from tests.speculation import checkpoints as kinds
from tests.speculation.conftest import target  # noqa: F401
from tests.tiny_adapters import adapter_tensors, write_adapter
from tests.tiny_families import FAMILIES, GEMMA3, QWEN3_MOE
from tests.tiny_model import CONFIG, write_tiny_model

SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "num_gpu_blocks_override": 32}
EXACT = SIZES | {"dtype": "float32"}
UNEVEN = {"vocab_size": 513, "intermediate_size": 250}
LORA = {"enable_lora": True}


def outcome(llm, **options):
    """Tokens, and the logprobs of a prompt that has ids of every device's vocabulary."""
    last = llm._core.engine.runner.model.spec.vocab_size - 1
    ids = {"prompt_token_ids": [*prompt(39)["prompt_token_ids"], last]}
    seeded = SamplingParams(seed=1, temperature=3, max_tokens=12, ignore_eos=True)
    outputs = generate(
        llm, [ids] * 2, [greedy(max_tokens=12, prompt_logprobs=0), seeded], **options
    )
    scores = zip(outputs[0].prompt_logprobs[1:], ids["prompt_token_ids"][1:], strict=True)
    return [o.outputs[0].token_ids for o in outputs], [top[token].logprob for top, token in scores]


def assert_same(found, expected, tolerance=2e-4):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], rtol=0, atol=tolerance)


def bytes_on(device, tree):
    shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
    return sum(shard.data.nbytes for shard in shards if shard.device == device)


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        (UNEVEN, 4, {"quantization": "int8"}),
        slow(FAMILIES["qwen2"] | UNEVEN, 4, {}),
        slow(GEMMA3 | {"num_hidden_layers": 3}, 2, {}),
        slow(QWEN3_MOE | {"moe_intermediate_size": 95}, 2, {"quantization": "int8"}),
        slow(UNEVEN, 2, {"load_format": "dummy"}),
    ],
)
def test_the_output_is_one_devices(tmp_path, family, size, settings):
    folder = write_tiny_model(tmp_path / "model", **family)
    name = "rank_stabilised" if "num_experts" in family else "every"
    adapter = LoRARequest("a", 1, write_adapter(tmp_path / "adapter", name, CONFIG | family))
    found = []
    for devices in (1, size):
        with LLM(folder, tensor_parallel_size=devices, **EXACT | LORA | settings) as llm:
            found.append([outcome(llm), outcome(llm, lora_request=adapter)])
    assert found[0][0] != found[0][1]
    for one, several in zip(*found, strict=True):
        assert_same(several, one)


def test_the_cpu_kernels_agree_up_to_rounding(target):  # noqa: F811
    found = []
    for size in (1, 2):
        with target.engine(tensor_parallel_size=size, **SIZES) as llm:
            found.append(outcome(llm)[1])
    assert np.abs(np.subtract(*found)).mean() < 0.05


@pytest.mark.parametrize(
    ("size", "drafters"),
    [(4, [kinds.mtp]), slow(2, [kinds.eagle3, kinds.dflash, kinds.draft_model, kinds.ngram])],
)
def test_speculation_offload_and_preemption_change_nothing(target, tmp_path, size, drafters):  # noqa: F811
    settings = {"tensor_parallel_size": size, "kv_cache_dtype": "int8_per_token_head"}
    with target.engine(**settings | pairs.ENGINES[pairs.SECOND]) as llm:
        alone = pairs.run(llm, together=False)
    for drafter in drafters:
        setting = kinds.write_drafter(drafter, tmp_path / drafter.__name__, None).setting
        with target.engine(setting, kv_offloading_size=0.1, **settings) as llm:
            assert pairs.run(llm, together=True) == pairs.run(llm, together=True) == alone
            assert llm._core.engine.scheduler.cache.host.hit_tokens > 0
        assert {accepted > 0 for _, accepted in llm.outcomes} == {False, True}


def test_empty_arrays_keep_their_shapes_on_the_way_through_the_devices():
    specs = jax.P(AXIS), {"whole": jax.P(), "split": jax.P(AXIS)}
    empty = dict.fromkeys(specs[1], np.zeros((4, 0), np.int32))
    mesh = Mesh(np.array(jax.devices()[:2]), (AXIS,))
    found = jax.jit(on_each_device(lambda *own: own, mesh, specs, specs))(np.arange(4), empty)
    assert found[0].tolist() == [0, 1, 2, 3]
    assert [(array.shape, array.dtype) for array in found[1].values()] == [((4, 0), np.int32)] * 2


def test_no_device_ever_holds_more_than_its_share(tiny_folder, monkeypatch):
    placed, place = [], loading.place
    monkeypatch.setattr(loading, "place", lambda *a: placed.append(place(*a)) or placed[-1])
    held = {}
    for size in (1, 2, 4):
        placed.clear()
        with LLM(tiny_folder, tensor_parallel_size=size, **EXACT) as llm:
            state, last = llm._core.engine.runner.executor.state, jax.devices()[size - 1]
            held[size] = [bytes_on(last, part) for part in (state.weights, state.kv)]
        assert bytes_on(last, placed) == held[size][0]
    (weights, kv), norms, keys_and_values = held[1], 4 * 5 * 128, 4 * 2 * 2 * 128 * 128
    assert held[2] == [(weights + norms) / 2, kv / 2]
    # Two KV heads, each on two devices.
    assert held[4] == [(weights + 3 * norms + keys_and_values) / 4, kv / 2]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 3}, "can't be split over 3 devices: .* can be 1, 2, 4$"),
        ({"tensor_parallel_size": 0}, "an integer >= 1"),
        (
            {"tensor_parallel_size": 4}
            | {
                "hf_overrides": {
                    "num_attention_heads": 12,
                    "num_key_value_heads": 3,
                    "hidden_size": 96,
                }
            },
            "can be 1, 3, 6, 12$",
        ),
        (
            {"tensor_parallel_size": 8, "hf_overrides": {"num_attention_heads": 8}},
            "needs 8 devices, and JAX finds 4",
        ),
        ({"mesh": "model"}, "must be a jax.sharding.Mesh"),
        ({"mesh": (2,), "tensor_parallel_size": 4}, "is 4, but the mesh gives 2"),
    ],
)
def test_what_cannot_work_is_refused(tiny_folder, settings, cause):
    if settings.get("mesh") == (2,):
        settings = settings | {"mesh": jax.make_mesh((2,), ("model",))}
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_folder, **settings)


@pytest.mark.parametrize(
    ("shape", "axes", "size"), [((2, 2), ("data", "model"), 2), slow((2, 2), ("x", "y"), 4)]
)
def test_a_trainer_works_on_its_own_mesh(tmp_path, shape, axes, size):
    folder, ids = (
        write_tiny_model(tmp_path, **FAMILIES["qwen2"] | UNEVEN),
        np.arange(20).reshape(2, 10),
    )
    mesh = jax.make_mesh(shape, axes, devices=jax.devices()[::-1])

    def trained(llm, params, ids):
        gradient = jax.jit(jax.grad(lambda p: llm.token_logprobs(p, ids).mean()))(params)
        return jax.tree.map(lambda p, g: p + g / 8, params, gradient)

    with LLM(folder, **EXACT | LORA) as llm:
        start = jax.device_get(llm.params)
        llm.update_weights(trained(llm, llm.params, ids))
        adapter = adapter_tensors("every", CONFIG | UNEVEN)
        expected = outcome(llm), outcome(llm, lora_request=llm.update_adapter("a", adapter))
    with jax.set_mesh(mesh), LLM(folder, mesh=mesh, **EXACT | LORA) as llm:
        params = llm.params
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(params), start)
        query = params["layers"][0]["query"]
        assert query.sharding.mesh == mesh
        assert query.sharding.shard_shape(query.shape) == (256 // size, 128)
        params = trained(llm, params, jax.device_put(ids, jax.P(axes[0])))
        with counting_compiles() as compiles:
            llm.update_weights(params)
        assert compiles == []
        assert_same(outcome(llm), expected[0], 1e-3)

        def by_rows(array):
            return jax.device_put(array, jax.P(axes[0]) if len(array) % 2 == 0 else jax.P())

        llm.sleep(2)
        llm.update_weights(jax.tree.map(by_rows, params))
        llm.wake_up()
        request = llm.update_adapter("a", jax.tree.map(by_rows, adapter))
        assert_same(outcome(llm, lora_request=request), expected[1], 1e-3)


def with_fused_experts(tensors, params):
    """As the modules of transformers 5 hold them."""
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for index, layer in enumerate(jax.device_get(params)["layers"]):
        if "router" in layer:
            prefix = f"model.layers.{index}.mlp.experts"
            fused[f"{prefix}.gate_up_proj"] = np.hstack([layer["expert_gate"], layer["expert_up"]])
            fused[f"{prefix}.down_proj"] = layer["expert_down"]
    return fused


def test_experts_come_back_from_the_host_a_checkpoint_and_other_devices(tmp_path):
    folder = write_tiny_model(tmp_path / "model", **QWEN3_MOE | UNEVEN)
    with LLM(folder, tensor_parallel_size=2, **EXACT) as llm:
        before, params = outcome(llm), llm.params
        llm.sleep(1)
        llm.save_checkpoint(tmp_path / "saved")
        llm.wake_up()
        assert outcome(llm) == before
        llm.update_weights(jax.tree.map(jnp.negative, params))
        assert outcome(llm) != before
        elsewhere = NamedSharding(jax.make_mesh((2,), ("x",), devices=jax.devices()[2:]), jax.P())
        tensors = as_tensors(jax.device_get(params), llm._core.engine.runner.model.spec)
        llm.update_weights(jax.device_put(tensors, elsewhere))
        assert outcome(llm) == before
        llm.update_weights(with_fused_experts(tensors, params))
        assert outcome(llm) == before
        # In no form does a device get more than its share of the experts, or gather the rest.
        for program in llm._core.engine.runner.weights._programs.values():
            for name, shardings in dict(*program.input_shardings[0][1:]).items():
                if name.startswith("expert_"):
                    assert not any(s.is_fully_replicated for s in jax.tree.leaves(shardings))
                    assert "all-gather" not in program.as_text()
    with LLM(tmp_path / "saved", **EXACT) as llm:
        assert_same(outcome(llm), before)
