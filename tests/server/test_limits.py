import json

import pytest
from pydantic import ValidationError

from jaxserve.sampling.adjustments import TokenLists
from jaxserve.server.api.chat_completions import ChatRequest
from jaxserve.server.api.completions import CompletionRequest
from jaxserve.server.api.tokenize import DetokenizeRequest
from jaxserve.text.grammar import GrammarCompiler
from tests.server.servers import force, server_thread
from tests.tiny_model import write_tiny_model


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": ["a"] * 5, "n": 1024}, "n"),
        ({"prompt": ["a"] * 4097}, "prompt"),
        ({"prompt": "a", "stop": ["b"] * 257}, "stop"),
        ({"prompt": "a", "stop": "b" * 1025}, "stop"),
        ({"prompt": "a", "structured_outputs": {"regex": "a" * 2**19}}, "structured_outputs"),
    ],
)
def test_a_request_past_a_limit_is_refused(tiny, body, field):
    response = tiny.post("completions", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_nesting_is_counted_outside_strings(tiny):
    def status(depth):
        body = '{"prompt": "a", "max_tokens": 1, "user": "\\\\\\"' + "[" * 200 + '\\\\", "other": '
        return tiny.post(
            "completions", body + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        ).status_code

    assert (status(128), status(129)) == (200, 400)


def test_a_text_that_cannot_fit_is_refused_without_tokenising(tiny):
    assert "characters" in tiny.post("completions", {"prompt": "a" * 10**6}).text


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"prompt": [7] * 100, "n": 1024, "max_tokens": 1, "prompt_logprobs": 20}, "--max-reply"),
        ({"prompt": [7], "n": 1024, "max_tokens": 100, "logprobs": 20}, "--max-reply-logprobs"),
        ({"prompt": [7], "allowed_token_ids": [5] * (2**20 + 1)}, "1048576 ids"),
        ({"prompt": [[]] * (2**19 + 1)}, "524288 strings"),
        ({"prompt": [7] * 5_000_000}, "values"),
        ({"prompt": [7], "request_id": "a" * 1025}, "1024"),
    ],
)
def test_the_refusal_names_the_limit(tiny, body, limit):
    response = tiny.post("completions", body)
    assert response.status_code == 400 and limit in response.json()["error"]["message"]


def test_a_default_length_shrinks_to_the_limit_on_logprobs(tiny_folder):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 8}
    with server_thread(tiny_folder, {"max_reply_logprobs": 30}, **sizes) as (_, api, _):
        [choice] = api.chat(logprobs=True, top_logprobs=9, **force(8)).choices
    assert (len(choice.logprobs.content), choice.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (CompletionRequest, {"prompt": "a", "stop_token_ids": ["a"] * 99}),
        (CompletionRequest, {"prompt": "a", "logit_bias": dict.fromkeys("abcdefgh", "a")}),
        (ChatRequest, {"messages": [1] * 99}),
        (ChatRequest, {"messages": [], "tools": [1] * 99}),
        (DetokenizeRequest, {"tokens": ["a"] * 99}),
    ],
)
def test_a_list_of_wrong_items_makes_one_error(schema, body):
    with pytest.raises(ValidationError) as caught:
        schema.model_validate(body)
    assert caught.value.error_count() == 1


def test_options_are_built_once_for_all_prompts_and_samples(tiny, monkeypatch):
    built = []
    for owner, name in ((GrammarCompiler, "compile"), (TokenLists, "of")):
        build = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, build=build: built.append(build) or build(*a))
    fields = {"structured_outputs": {"choice": ["a", "b"]}, "allowed_token_ids": [67, 2] * 9}
    assert len(tiny.complete([[7], [8], [9]], n=2, **fields).choices) == 6
    assert len(built) == 2


def test_the_models_defaults_never_refuse_a_request(tmp_path):
    defaults = {"min_new_tokens": 8, "stop_strings": ["a"]}
    (write_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(defaults))
    with server_thread(tmp_path, max_num_seqs=2, max_num_batched_tokens=8) as (_, api, _):
        assert api.complete([7] * 508).usage.completion_tokens == 4


def test_a_reply_of_megabytes_arrives_whole(tiny):
    reply = tiny.http.post("/tokenize", json={"prompt": "1" * 10**6})
    assert len(reply.content) == int(reply.headers["Content-Length"]) > 2 * 2**20
    assert len(reply.json()["tokens"]) == 10**6 + 1
