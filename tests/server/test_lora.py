import pytest

from jaxserve.engine.core import EngineCore
from tests.reference import ADAPTER_CASES
from tests.server.servers import server_thread, wait_until
from tests.tiny_adapters import write_adapter

SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "enable_lora": True}


@pytest.fixture(scope="module")
def api(tiny_folder, tmp_path_factory):
    path = write_adapter(tmp_path_factory.mktemp("adapter"), "every")
    options = {"lora_modules": (("first", str(path)),), "has_adapter_routes": True}
    with server_thread(tiny_folder, options, **SIZES) as (_, api, _):
        yield api


def answers_as(api, model, adapter):
    case = ADAPTER_CASES[f"{adapter}/length_37"]
    fields = {"model": model, "max_tokens": 8, "logprobs": 0, "return_tokens_as_token_ids": True}
    reply = api.complete(case.prompt_token_ids, **fields)
    assert reply.model == model
    return reply.choices[0].logprobs.tokens == [f"token_id:{token}" for token in case.token_ids]


def test_a_request_picks_an_adapter_by_its_model(api):
    cards = [(card.id, card.parent) for card in api.openai.models.list()]
    assert cards == [(api.name, None), ("first", api.name)]
    assert answers_as(api, "first", "every") and not answers_as(api, api.name, "every")
    adapted, base = (api.chat(model=name, max_tokens=8) for name in ("first", api.name))
    assert adapted.choices[0].message.content != base.choices[0].message.content


def test_loading_replacing_and_unloading(api, tmp_path):
    def post(route, **body):
        return api.post(f"{route}_lora_adapter", {"lora_name": "new"} | body).status_code

    path = str(write_adapter(tmp_path, "patterned"))
    assert post("load", lora_path=path) == 200 and answers_as(api, "new", "patterned")
    write_adapter(tmp_path, "rank_stabilised", use_dora=True)
    assert post("load", lora_path=path, load_inplace=True) == 400
    write_adapter(tmp_path, "rank_stabilised")
    assert post("load", lora_path=path) == post("load", lora_path=path, lora_name=api.name) == 400
    assert answers_as(api, "new", "patterned")
    assert post("load", lora_path=path, load_inplace=True) == 200
    assert answers_as(api, "new", "rank_stabilised")
    assert (post("unload"), post("unload")) == (200, 404)
    assert api.post("completions", {"model": "new", "prompt": "a"}).status_code == 404


def test_a_request_keeps_the_adapter_that_it_arrived_for(api, tmp_path, monkeypatch):
    path, library = str(write_adapter(tmp_path, "patterned")), []
    api.post("load_lora_adapter", {"lora_name": "brief", "lora_path": path}).raise_for_status()

    def unload_and_add(core, *arguments, add=EngineCore.add):
        assert core.adapters.unload("brief")
        library.append(core.adapters)
        return add(core, *arguments)

    monkeypatch.setattr(EngineCore, "add", unload_and_add)
    assert answers_as(api, "brief", "patterned")
    wait_until(lambda: not library[0].held)


def test_the_routes_are_off_unless_enabled(tiny):
    assert tiny.post("load_lora_adapter", {"lora_name": "a", "lora_path": "."}).status_code == 404
