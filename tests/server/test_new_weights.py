"""A trainer in another process has a running server load its checkpoints."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from jaxserve import LLM
from tests.engine.helpers import counting_compiles
from tests.quantization.recorded import FOLDER, load, save
from tests.research.conftest import SIZES, changed
from tests.server.servers import server_process, server_thread
from tests.server.test_sleep import OPTIONS, post
from tests.tiny_model import poison, write_tiny_model

PROMPT = [7] * 40


@pytest.fixture(scope="module")
def serving(tiny_folder):
    with server_thread(tiny_folder, OPTIONS, max_num_batched_tokens=8, max_num_seqs=2) as found:
        yield found[1], found[0].core


@pytest.fixture(scope="module")
def trained(tiny_folder, tmp_path_factory):
    with LLM(tiny_folder, **SIZES) as llm:
        llm.update_weights(changed(llm.params))
        llm.save_checkpoint(folder := tmp_path_factory.mktemp("trainer") / "step-1")
        [output] = llm.score([PROMPT], [[9]], use_tqdm=False)
    return folder, output[0]


def reload(api, path):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
    return api.http.post("/collective_rpc", json=body)


def ask(api):
    """The logprob of token 9, the version behind it, and how many tokens were cached."""
    reply = api.complete(PROMPT, max_tokens=1, logprobs=0, allowed_token_ids=[9])
    logprob = reply.choices[0].logprobs.token_logprobs[0]
    return logprob, reply.weight_version, reply.usage.prompt_tokens_details.cached_tokens


def test_a_checkpoint_is_served_with_no_compile_and_no_old_prefix(serving, trained, tiny_folder):
    (api, core), (folder, expected) = serving, trained
    core.engine.runner.weights.prepare()  # As `serve` does.
    ask(api)
    old, version, cached = ask(api)
    assert cached and old != pytest.approx(expected, abs=0.1)
    with counting_compiles() as compiled:
        assert reload(api, folder).json() == {"weight_version": version + 1}
        assert ask(api) == (pytest.approx(expected, abs=0.02), version + 1, 0)
    assert not compiled
    assert post(api, "/sleep?level=2") == post(api, "/wake_up") == 200
    assert ask(api)[0] == pytest.approx(expected, abs=0.02)
    assert reload(api, tiny_folder).status_code == 200 and ask(api)[0] == old


def test_a_wrong_checkpoint_is_refused_whole(serving, tmp_path):
    api = serving[0]
    before = ask(api)[:2]
    write_tiny_model(tmp_path / "rope", rope_theta=5.0)
    (write_tiny_model(tmp_path / "bare", intermediate_size=128) / "config.json").unlink()
    poison(write_tiny_model(tmp_path / "nan"), 5)
    config, tensors = load(short := write_tiny_model(tmp_path / "short"))
    del tensors["model.norm.weight"]
    save(short, config, {name: np.negative(array) for name, array in tensors.items()})
    cut = write_tiny_model(tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-8])
    causes = {"rope": "in rope", "bare": "has shape", "nan": "NaN", "short": "lacks 1 tensors"}
    causes |= {"cut": "damaged", "absent": "not a folder", "\0": "not a folder", "a" * 999: "long"}
    for name, cause in causes.items():
        reply = reload(api, tmp_path / name)
        assert reply.status_code == 400 and cause in reply.text, reply.text
    for wrong in ({"kwargs": {"weight_path": "a"}}, {"args": ["a"]}):
        assert post(api, "/collective_rpc", method="reload_weights", **wrong) == 400
    assert ask(api)[:2] == before


def test_a_quantised_checkpoint_never_replaces_floats(serving, tiny_folder, tmp_path):
    api, (config, tensors) = serving[0], load(tiny_folder)
    before = ask(api)[:2]
    name = "model.layers.0.mlp.down_proj.weight"
    tensors |= {name: tensors[name].astype(float8_e4m3fn), f"{name}_scale": np.ones((), "f4")}
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    reply = reload(api, save(tmp_path, config, tensors))
    assert reply.status_code == 400 and "it is quantised" in reply.text, reply.text
    (tmp_path / "config.json").unlink()
    reply = reload(api, tmp_path)
    assert reply.status_code == 400 and name in reply.text, reply.text
    assert ask(api)[:2] == before


def test_a_quantised_checkpoint_is_never_replaced():
    with server_thread(FOLDER / "int8", OPTIONS, **SIZES) as (_, api, _):
        reply = reload(api, FOLDER / "int8")
    assert reply.status_code == 400 and "can't replace a quantised checkpoint" in reply.text


def test_the_route_is_off_unless_enabled(tiny, tiny_folder):
    assert reload(tiny, tiny_folder).status_code == 404


@pytest.mark.slow
def test_several_api_servers_need_only_the_variable(tiny_folder, trained, tmp_path):
    flags = "--api-server-count", 2, "--max-num-batched-tokens", 8, "--max-num-seqs", 2
    with server_process(tmp_path / "log", tiny_folder, *flags, VLLM_SERVER_DEV_MODE="1") as (
        _,
        api,
    ):
        assert reload(api, tmp_path / "absent").status_code == 400
        assert reload(api, trained[0]).json() == {"weight_version": 1}
        assert ask(api)[:2] == (pytest.approx(trained[1], abs=0.02), 1)
