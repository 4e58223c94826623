import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, EngineStoppedError, LoRARequest
from jaxserve.models.registry import read_spec
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.params import flatten
from tests.engine.helpers import counting_compiles, generate, greedy, on_engine, prompt
from tests.research.conftest import SIZES, changed, result, run
from tests.server.servers import wait_until
from tests.tiny_adapters import adapter_tensors, write_adapter
from tests.tiny_families import FAMILIES
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model


def live_bytes():
    gc.collect()
    return sum(
        {array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}.values()
    )


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "gemma3"])
def test_params_are_plain_and_hugging_face_names_are_taken(tmp_path, name):
    config = CONFIG | FAMILIES[name]
    checkpoint = Checkpoint(write_tiny_model(tmp_path, **config), spec := read_spec(config))
    with LLM(tmp_path, load_format="dummy", **SIZES) as llm:
        assert llm.update_weights(tiny_tensors(config)) == llm.weight_version == 1
        flat = flatten(llm.params)
    assert flat.keys() == spec.parameter_shapes().keys()
    for parameter, array in flat.items():
        assert isinstance(array, jax.Array) and array.dtype == jnp.bfloat16
        np.testing.assert_array_equal(array, checkpoint.read(parameter).astype(jnp.bfloat16))


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8", "kv_offloading_size": 0.01}])
def test_an_update_is_as_a_fresh_engine_and_compiles_nothing(tiny_folder, settings):
    with LLM(tiny_folder, **SIZES | settings) as llm, LLM(tiny_folder, **SIZES | settings) as fresh:
        llm.warm_up()
        before, _, _ = run(llm), run(llm, 1, 500), run(llm, 2)
        masters = changed(own := llm.params)
        copies, size = jax.tree.map(np.array, (masters, own)), live_bytes()
        with counting_compiles() as compiles, jax.transfer_guard("disallow_explicit"):
            for params in (own, masters, own, masters):
                llm.update_weights(params)
        assert (compiles, live_bytes()) == ([], size)
        jax.tree.map(np.testing.assert_array_equal, (masters, own), copies)
        fresh.update_weights(masters)
        jax.tree.map(lambda array: array.delete(), (masters, own))
        outputs = [run(llm, 2), run(llm)]
        assert [(out.num_cached_tokens, out.weight_version) for out in outputs] == [(0, 4)] * 2
        assert result(outputs[1]) == result(run(fresh)) != result(before)


def without(tree, key):
    return {name: leaf for name, leaf in tree.items() if name != key}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda layer: without(layer, "up"), r"lacks 1 .* layers\.1\.up"),
        (lambda layer: layer | {"extra": layer["up"]}, r"holds layers\.1\.extra"),
        (lambda layer: layer | {"up": layer["up"].T}, r"\(128, 256\) at layers\.1\.up"),
        (lambda layer: layer | {"up": layer["up"].astype(int)}, r"at layers\.1\.up, not int32"),
        (lambda layer: layer | {"up": None}, r"at layers\.1\.up, not NoneType"),
        (lambda layer: layer["up"].delete() or layer, r"deleted array at layers\.1\.up"),
    ],
)
def test_a_wrong_tree_is_refused_whole(llm, spoil, cause):
    before, params = run(llm), changed(llm.params)
    params["layers"][1] = spoil(params["layers"][1])
    with pytest.raises(ValueError, match=cause):
        llm.update_weights(params)
    assert (result(after := run(llm)), after.weight_version) == (result(before), 0)


def test_an_update_inside_jit_is_refused_whole(llm):
    before, params = run(llm), changed(llm.params)
    layer = params["layers"].pop()
    update = jax.jit(
        lambda last: llm.update_weights(params | {"layers": [*params["layers"], last]})
    )
    with pytest.raises(ValueError, match=r"outside jax\.jit"):
        update(layer)
    assert result(run(llm)) == result(before)


def pause_after(llm, steps):
    """Stops the engine's thread after that many steps, until the event is set."""
    paused, resume, count = threading.Event(), threading.Event(), iter(range(10**6))
    llm._core.loop.observer = lambda _: next(count) == steps and (paused.set(), resume.wait())
    return paused, resume


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_a_running_request_finishes_first_or_carries_on(llm, tiny_folder, mode):
    params, long = changed(llm.params), greedy(max_tokens=60, logprobs=0, ignore_eos=True)
    paused, resume = pause_after(llm, 15)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, llm, prompt(40), long)
        paused.wait()
        pool.submit(llm.update_weights, params, mode=mode)
        wait_until(lambda: llm._core.loop._calls.qsize() == 1)
        later = pool.submit(run, llm)
        wait_until(lambda: llm._core.loop._calls.qsize() == 2)
        resume.set()
    (sample,) = running.result()[0].outputs
    assert sample.weight_versions == sorted(sample.weight_versions)
    assert set(sample.weight_versions) == ({0} if mode == "wait" else {0, 1})
    text = prompt(40)["prompt_token_ids"] + sample.token_ids
    (again,) = generate(llm, [text], long)
    with LLM(tiny_folder, **SIZES) as fresh:
        fresh.update_weights(params)
        assert result(later.result()) == result(run(fresh))
        assert result(again) == result(generate(fresh, [text], long)[0])


def test_closing_ends_an_update_that_waits(llm):
    on_engine(llm, lambda engine: setattr(engine, "step", list))
    params = llm.params
    with ThreadPoolExecutor() as pool:
        pool.submit(run, llm)
        wait_until(lambda: llm._core.engine.has_work)
        update = pool.submit(llm.update_weights, params)
        wait_until(lambda: llm._core.loop._when_idle)
        llm.close()
    assert isinstance(update.exception(), EngineStoppedError)


def test_an_adapter_from_arrays_is_as_its_folder(tiny_folder, tmp_path):
    arrays = jax.tree.map(jnp.asarray, adapter_tensors("every"))
    with LLM(tiny_folder, enable_lora=True, **SIZES) as llm:
        folder = run(llm, lora_request=LoRARequest("a", 1, write_adapter(tmp_path, "every")))
        first = run(llm, lora_request=llm.update_adapter("policy", arrays, scale=2))
        with counting_compiles() as compiles:
            second = run(llm, lora_request=llm.update_adapter("policy", arrays, scale=0.5))
        assert (result(second), second.num_cached_tokens, compiles) == (result(folder), 0, [])
        assert result(first) != result(second)

        def tree(width=128, value=0.1):
            pair = {"lora_A": jnp.full((2, width), value), "lora_B": jnp.ones((256, 2))}
            return {"layers": [{}, {"query": pair}]}

        for wrong, cause in ((tree(width=5), r"layers\.1\.query"), (tree(value=np.inf), "finite")):
            with pytest.raises(ValueError, match=cause):
                llm.update_adapter("policy", wrong)
        assert result(run(llm, lora_request=LoRARequest("policy"))) == result(second)
        assert result(run(llm, lora_request=llm.update_adapter("b", tree()))) != result(run(llm))


def test_the_trainers_mesh_is_no_concern_of_the_engines(tiny_folder):
    arrays = adapter_tensors("rank_stabilised")
    with (
        jax.set_mesh(mesh := jax.make_mesh((1,), ("data",))),
        LLM(tiny_folder, enable_lora=True, **SIZES) as llm,
    ):
        inside = run(llm, lora_request=llm.update_adapter("a", arrays))
        assert jax.sharding.get_mesh() == mesh
        with jax.set_mesh(None):
            assert result(run(llm, lora_request=llm.update_adapter("a", arrays))) == result(inside)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_sleep_frees_memory_and_wakes_with_the_latest_weights(tiny_folder, level):
    empty = live_bytes()
    with LLM(tiny_folder, **SIZES) as llm:
        llm.update_weights(params := jax.device_get(changed(llm.params)))
        params, before = jax.tree.map(np.array, params), run(llm)
        weights, awake = sum(leaf.size * 2 for leaf in jax.tree.leaves(params)), live_bytes()
        llm.sleep(level)
        assert live_bytes() - empty == pytest.approx(0 if level else weights, abs=1000)
        with pytest.raises(RuntimeError, match="asleep"):
            run(llm)
        if level == 2:
            with pytest.raises(RuntimeError, match="update_weights first"):
                llm.wake_up()
            llm.update_weights(params)
        assert llm.params["head"][9, 9] == params["head"][9, 9].astype(jnp.bfloat16)
        with counting_compiles() as compiles:
            llm.wake_up()
            after = run(llm)
        assert (result(after), after.num_cached_tokens, compiles) == (result(before), 0, [])
        assert live_bytes() == awake


def test_waking_follows_a_sleep_that_is_under_way(llm):
    began, resume = threading.Event(), threading.Event()
    llm._core.loop.call_when_idle(lambda e: (began.set(), resume.wait(), e.sleep_mode.sleep(0)))
    began.wait()
    threading.Timer(0.05, resume.set).start()
    llm.wake_up()
    assert resume.is_set() and not on_engine(llm, lambda _: llm.is_sleeping)


def test_an_engine_with_everything_leaves_no_array_and_no_setting_behind(tiny_folder, tmp_path):
    before = live_bytes(), dict(jax.config.values)
    with LLM(tiny_folder, enable_lora=True, kv_offloading_size=0.01, **SIZES) as llm:
        run(llm, lora_request=llm.update_adapter("a", adapter_tensors("patterned")))
        llm.update_weights(llm.params)
        llm.sleep(1)
        llm.save_checkpoint(tmp_path)
    assert (live_bytes(), dict(jax.config.values)) == before


def test_nothing_is_served_from_half_an_update(llm, monkeypatch):
    params, before, weights = llm.params, result(run(llm)), llm._core.engine.runner.weights

    def fail_midway(flat, write=weights.write):
        write(flat)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(weights, "write", fail_midway)
        llm.update_weights(changed(params))
    for use in (lambda: run(llm), lambda: llm.params):
        with pytest.raises(EngineStoppedError, match="failed midway"):
            use()
    assert llm.update_weights(params) == 1
    assert result(run(llm)) == before
