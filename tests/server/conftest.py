import json

import pytest

from tests.reference import SMOLLM
from tests.server.servers import server_process, server_thread
from tests.server.wire import TEMPLATE
from tests.tiny_model import write_tiny_model


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="package")
def api(log, smollm_folder):
    """SmolLM2 by its Hub name, in its default dtype, in a process of its own.

    Its log shows each program that is lowered, and starts with one that proves this.
    """
    flags = "--max-model-len 256 --max-num-batched-tokens 64 --max-num-seqs 8"
    flags += " --kv-cache-memory-bytes 200M --enable-prompt-tokens-details"
    flags += " --tool-call-parser hermes"
    environment = {"JAX_LOG_COMPILES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    script = "import jax; jax.jit(lambda: 0)(); from jaxserve.cli import main; main()"
    with server_process(log, SMOLLM, *flags.split(), script=script, **environment) as (_, api):
        yield api


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Float32, with a window of 128, a pool that two requests overfill, and sampling defaults."""
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)
    defaults = {"temperature": 0, "max_new_tokens": 100}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    sizes = {"max_num_batched_tokens": 4, "max_num_seqs": 4, "num_gpu_blocks_override": 10}
    with server_thread(folder, dtype="float32", max_model_len=128, **sizes) as (_, api, _):
        yield api


@pytest.fixture(scope="package")
def keyed(agent_folder):
    """The core and the API of a server with a key, whose template shows all that it is given."""
    options = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "chat_template": TEMPLATE}
    options |= {"api_keys": ("secret",), "model_names": ("acme/tiny",), "max_queued_sequences": 1}
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 64}
    with server_thread(agent_folder, options, **sizes) as (parts, api, _):
        yield parts, api


@pytest.fixture(scope="package")
def wire(keyed):
    return keyed[1]
