import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import pytest

from jaxserve import LLM
from jaxserve.engine.messages import Failure, Sleep, WakeUp
from jaxserve.errors import StartupError
from jaxserve.server import api_servers
from tests.quantization.recorded import FOLDER, load, save
from tests.quantization.test_serving import EXACT, scores
from tests.server.servers import server_thread, wait_until
from tests.tiny_model import write_tiny_model

OPTIONS = {"has_dev_routes": True, "enable_sleep_mode": True}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True)
    sizes = {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    with server_thread(folder, OPTIONS, **sizes) as (parts, api, _):
        yield api, parts.core.engine, folder


def post(api, route, **body):
    return api.http.post(route, json=body or None).status_code


def answer(api):
    return api.complete([7] * 20, max_tokens=3, logprobs=0).choices[0].logprobs.token_logprobs


def is_sleeping(api):
    return api.http.get("/is_sleeping").json()["is_sleeping"]


def has_weights(engine):
    return isinstance(engine.runner.executor.state.weights[0], jax.Array)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_request_waits_for_the_wake_and_gets_the_same_answer(serving, level):
    api, engine, _ = serving
    expected = answer(api)
    assert post(api, f"/sleep?level={level}") == 200
    assert is_sleeping(api) and has_weights(engine) == (level == 0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(answer, api)
        wait_until(lambda: api.http.get("/load").json()["server_load"])
        assert post(api, "/wake_up?tags=weights") == 200
        assert is_sleeping(api) and has_weights(engine) and not waiting.done()
        assert post(api, "/wake_up?tags=kv_cache") == 200
        assert waiting.result() == expected and not is_sleeping(api)


def test_dropped_weights_come_from_the_disk_as_it_is_now(serving, tmp_path):
    api, _, folder = serving
    before, (config, tensors) = answer(api), load(folder)
    assert post(api, "/sleep?level=2") == 200
    shutil.move(folder / "model.safetensors", tmp_path)
    failed = api.http.post("/wake_up")
    assert failed.status_code == 500 and "still asleep" in failed.text and is_sleeping(api)
    save(folder, config, {name: array + array for name, array in tensors.items()})
    assert post(api, "/wake_up") == 200 and answer(api) != before

    shutil.move(tmp_path / "model.safetensors", folder / "model.safetensors")
    assert post(api, "/collective_rpc", method="reload_weights") == 409
    assert post(api, "/sleep") == post(api, "/collective_rpc", method="reload_weights") == 200
    assert post(api, "/wake_up") == 200 and answer(api) == before


def test_why_the_weights_can_not_be_read_reaches_an_api_servers_process():
    sent = []
    api_servers._send(SimpleNamespace(send=sent.append), Failure([0], StartupError("no files")))
    assert repr(pickle.loads(pickle.dumps(sent[0])).error) == "StartupError('no files')"


def test_a_sleep_can_abort_what_is_open(serving):
    api, engine, _ = serving
    assert post(api, "/sleep?level=0") == 200  # So that the request can't end by itself.
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(api.complete, "a")
        wait_until(lambda: engine.scheduler.waiting)
        assert post(api, "/sleep?mode=abort") == post(api, "/wake_up") == 200
        assert waiting.result().choices[0].finish_reason == "abort"


def test_a_bad_call_changes_nothing(serving):
    api = serving[0]
    for route in ("/sleep?level=3", "/sleep?level=a", "/sleep?mode=keep", "/wake_up?tags=all"):
        assert post(api, route) == 400
    assert post(api, "/collective_rpc", method="close") == 400
    assert post(api, "/wake_up") == 200 and not is_sleeping(api)


def test_the_routes_are_off_unless_enabled(tiny):
    assert post(tiny, "/sleep") == 404


def test_a_quantised_checkpoint_is_read_again():
    with LLM(FOLDER / "mixed", **EXACT) as llm:
        expected = list(scores(llm))
        llm._client.call(Sleep(2))
        llm._client.call(WakeUp(reloads=True))
        assert list(scores(llm)) == expected and llm.weight_version == 1
