"""The engine's side of images, on a tiny SmolVLM."""

import asyncio
import pickle
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, AsyncLLM, BeamSearchParams
from jaxserve.config import EngineConfig
from jaxserve.engine import messages
from jaxserve.errors import RequestError, StartupError
from jaxserve.runner.memory import measure_devices
from jaxserve.tuning.plan import Planner
from jaxserve.vision.smolvlm_inputs import SmolVLMPreprocessor
from tests.engine.helpers import counting_compiles, generate, greedy, on_engine, token_ids
from tests.pictures import shape
from tests.tiny_smolvlm import IMAGE, TILE_TOKENS, write_tiny_smolvlm

SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256}
RED, BLUE = shape("ellipse", "red"), shape("rectangle", "blue")  # Five tiles each.
WIDE = shape("ellipse", "green", (300, 100))  # Three.
PARAMS = greedy(max_tokens=12, logprobs=0)


def asking(*images, opening="what is in this picture that i have here ", **more):
    text = opening + " and ".join(["<image>"] * len(images)) + " tell me"
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **more}


PROMPTS = [asking(RED), asking(BLUE), asking(WIDE, RED, opening=""), "no picture at all"]


def num_encoded(llm):
    return on_engine(llm, lambda engine: engine.scheduler.images.num_encoded)


def assert_same(found, expected):
    assert token_ids(found) == token_ids(expected)
    totals = [[own.outputs[0].cumulative_logprob for own in side] for side in (found, expected)]
    np.testing.assert_allclose(*totals, atol=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    outputs = []
    for prompt in PROMPTS:
        llm.reset_prefix_cache()
        outputs += generate(llm, prompt, PARAMS)
    return outputs


def test_output_depends_on_the_image(alone):
    red, blue, both, _ = alone
    assert red.prompt_token_ids == blue.prompt_token_ids
    assert token_ids([red]) != token_ids([blue])
    assert both.prompt_token_ids.count(IMAGE) == 8 * TILE_TOKENS


def test_a_batch_gives_the_same_and_compiles_nothing(llm, alone):
    llm.warm_up()
    llm.reset_prefix_cache()
    with counting_compiles() as compiled:
        assert_same(generate(llm, PROMPTS, PARAMS), alone)
    assert not compiled


def test_a_prefix_hits_only_if_its_images_are_the_same(llm, alone):
    llm.reset_prefix_cache()
    _, other, same = (generate(llm, asking(own), PARAMS)[0] for own in (RED, BLUE, RED.copy()))
    assert other.num_cached_tokens == other.prompt_token_ids.index(IMAGE) // 16 * 16 > 0
    assert same.num_cached_tokens == (len(same.prompt_token_ids) - 1) // 16 * 16
    assert_same([same, other], alone[:2])


def test_an_image_is_encoded_once_for_each_salt(llm):
    llm.reset_prefix_cache()
    counts = [num_encoded(llm)]
    for prompt in (asking(RED), asking(RED, opening="and now"), asking(RED, cache_salt="b")):
        generate(llm, prompt, PARAMS)
        counts.append(num_encoded(llm))
    assert np.diff(counts).tolist() == [5, 0, 5]


def test_samples_beams_and_scores_see_the_image(llm, alone):
    llm.reset_prefix_cache()
    (expected,) = alone[1].outputs
    sampled = generate(llm, PROMPTS[1], greedy(max_tokens=12, n=3, temperature=1, top_k=1))
    assert token_ids(sampled) == [[expected.token_ids] * 3]
    (search,) = llm.beam_search([PROMPTS[1]], BeamSearchParams(beam_width=1, max_tokens=4))
    assert search.sequences[0].tokens[-4:] == list(expected.token_ids[:4])
    (scored,) = llm.score([PROMPTS[1]], [list(expected.token_ids)], use_tqdm=False)
    assert sum(scored) == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_gpu_blocks_override": 16, "kv_offloading_size": 0.01},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["offload", "two devices"],
)
def test_settings_leave_output_the_same(folder, alone, settings):
    with LLM(folder, **SIZES, **settings) as llm:
        for _ in range(2):
            assert_same(generate(llm, PROMPTS, PARAMS), alone)


def test_a_preempted_sequence_gets_its_images_again(llm, folder):
    params = greedy(max_tokens=60, logprobs=0, ignore_eos=True)
    with LLM(folder, **SIZES, num_gpu_blocks_override=16, enable_prefix_caching=False) as small:
        assert_same(generate(small, PROMPTS[:2], params), generate(llm, PROMPTS[:2], params))
        assert on_engine(small, lambda engine: engine.scheduler.num_preemptions)


def test_the_tower_outlasts_sleep_and_new_weights(llm, alone):
    params = llm.params
    assert params.keys() == {"embedding", "final_norm", "head", "layers"}
    llm.sleep(level=2)
    assert not on_engine(llm, lambda engine: hasattr(engine.runner.executor.state.tower[0], "item"))
    llm.update_weights(params)
    llm.wake_up()
    assert_same(generate(llm, PROMPTS, PARAMS), alone)


def test_a_saved_checkpoint_keeps_its_tower(llm, alone, tmp_path):
    llm.save_checkpoint(tmp_path / "saved")
    with LLM(tmp_path / "saved", **SIZES) as saved:
        assert_same(generate(saved, PROMPTS[:1], PARAMS), alone[:1])


def test_a_checkpoint_that_is_loaded_later_brings_its_tower(folder, alone, tmp_path):
    with LLM(other := write_tiny_smolvlm(tmp_path, seed="other"), **SIZES) as llm:
        before = generate(llm, PROMPTS[:1], PARAMS)
        assert token_ids(before) != token_ids(alone[:1])
        llm._client.call(messages.LoadCheckpoint(str(folder)))
        assert_same(generate(llm, PROMPTS[:1], PARAMS), alone[:1])
        llm.sleep(level=1)
        llm._client.call(messages.LoadCheckpoint(str(other)))
        write_tiny_smolvlm(other)
        llm._client.call(messages.ReloadWeights())
        llm.wake_up()
        assert_same(generate(llm, PROMPTS[:1], PARAMS), alone[:1])


def test_plan_counts_the_tower(folder, tmp_path):
    def plan(folder=folder, **settings):
        config = EngineConfig(model=str(folder), **SIZES, **settings)
        return Planner(config, measure_devices(jax.devices()[:1]))._option({}, {"max": 1})["bytes"]

    tensors = load_file(folder / "model.safetensors")
    assert plan()["weights"] == sum(own.nbytes for own in tensors.values())
    assert plan(language_model_only=True)["weights"] < plan()["weights"]
    assert plan(language_model_only=True)["working"] < plan()["working"]
    assert plan(write_tiny_smolvlm(tmp_path, has_tower=False)) == plan(language_model_only=True)


@pytest.mark.parametrize("has_tower", [True, False])
def test_text_only(tmp_path, alone, has_tower):
    folder = write_tiny_smolvlm(tmp_path, has_tower)
    with LLM(folder, **SIZES, language_model_only=has_tower) as llm:
        assert on_engine(llm, lambda engine: engine.runner.executor.state.tower) is None
        assert_same(generate(llm, PROMPTS[-1], PARAMS), alone[-1:])
        with pytest.raises(RequestError, match="takes only text"):
            generate(llm, asking(RED), PARAMS)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (asking(RED, opening="<image>"), "has 1 images, but the prompt has <image> 2 times"),
        (asking(RED) | {"prompt": "none"}, "0 times"),
        (asking(RED, BLUE, RED, BLUE), "maximum context length is 256"),
        (asking(*[RED] * 101) | {"prompt": "a"}, "limit_mm_per_prompt allows 100"),
        (asking("red.png"), "multi_modal_data"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, 'one key is "image"'),
    ],
)
def test_bad_prompts_are_refused(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        generate(llm, prompt, PARAMS)


@pytest.mark.parametrize("overrides", [{"max_image_size": {"longest_edge": 8}}, {"size": "large"}])
def test_bad_processor_settings_are_refused(folder, overrides):
    with pytest.raises(StartupError, match="language_model_only"):
        LLM(folder, **SIZES, mm_processor_kwargs=overrides)


def test_a_request_and_the_preprocessor_cross_to_another_process(llm):
    info, request = llm._inputs.info, llm._inputs.request(asking(WIDE), PARAMS, "a")
    copy, sent = pickle.loads(pickle.dumps((info.preprocessor, request)))
    tiles = copy.prepare(WIDE, llm._inputs.tokenizer.encode).tiles
    for tile, span in zip(tiles, sent.images.spans, strict=True):
        np.testing.assert_array_equal(tile.inputs[0], span.tile.inputs[0])


def test_async_llm_preprocesses_off_the_event_loop(folder, alone, monkeypatch):
    threads, prepare = [], SmolVLMPreprocessor.prepare

    def noting(*arguments):
        threads.append(threading.current_thread())
        return prepare(*arguments)

    async def run():
        async with AsyncLLM(folder, **SIZES) as llm:
            return [output async for output in llm.generate(PROMPTS[0], PARAMS)][-1:]

    monkeypatch.setattr(SmolVLMPreprocessor, "prepare", noting)
    assert_same(asyncio.run(run()), alone[:1])
    assert threads and threading.current_thread() not in threads
