import httpx
import openai
import pytest

from tests.server.servers import HI, force, server_thread

ORIGIN = "https://app.example"
OPTIONS = {
    "api_keys": ("first", "sécond"),
    "allowed_origins": (ORIGIN,),
    "model_names": ("mine", "alias"),
    "chat_template": "{{ greeting }}{{ messages[0].content }}"
    "{% if escape %}{{ ''.__class__.__mro__ }}{% endif %}",
    "template_variables": {"greeting": "Oh "},
    "has_dev_routes": True,
}


@pytest.fixture(scope="module")
def guarded(tiny_folder):
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_logprobs": -1}
    settings |= {"override_generation_config": {"max_new_tokens": 3}}
    settings |= {"hf_overrides": {"max_position_embeddings": 64}}
    with server_thread(tiny_folder, OPTIONS, **settings) as (_, api, _):
        yield api


def test_the_key_guards_every_route_but_two(guarded):
    paths = [*guarded.http.get("/openapi.json").json()["paths"], "/openapi.json", "/health/x"]
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        for header in (
            {},
            *({"Authorization": v} for v in ("Bearer firs", "Basic first", "first")),
        ):
            replies = {path: stranger.get(path, headers=header) for path in paths}
            unguarded = [path for path, reply in replies.items() if reply.status_code != 401]
            assert unguarded == ["/health", "/metrics"]
        assert replies["/tokenize"].json() == {"error": "Unauthorized"}
        assert stranger.get(
            "/version", headers={"Authorization": "bearer sécond".encode()}
        ).is_success


def test_only_named_origins_may_call_from_a_page(guarded, tiny):
    def allowed(api, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        reply = api.http.options("/v1/completions", headers=headers)
        return reply.headers.get("Access-Control-Allow-Origin")

    assert allowed(guarded, ORIGIN) == ORIGIN
    assert allowed(guarded, "https://other.example") is allowed(tiny, ORIGIN) is None


def test_routes_that_change_state_are_off_unless_enabled(guarded, tiny):
    assert guarded.http.post("/reset_prefix_cache").json() == {"success": True}
    for route in ("/reset_prefix_cache", "/start_profile"):
        assert tiny.http.post(route).status_code == 404


def test_every_name_is_served_under_the_first(guarded, tiny_folder):
    cards = [(card.id, card.root, card.max_model_len) for card in guarded.openai.models.list()]
    assert cards == [(name, str(tiny_folder), 64) for name in ("mine", "alias")]
    assert guarded.complete("a", model="alias").model == "mine"
    with pytest.raises(openai.NotFoundError):
        guarded.complete("a", model=str(tiny_folder))


def test_the_operators_length_is_a_cap(guarded):
    assert guarded.complete("a", max_tokens=9, **force(8)).usage.completion_tokens == 3


def test_minus_one_asks_for_the_whole_vocabulary(guarded):
    scores = guarded.complete([7, 8], max_tokens=1, prompt_logprobs=-1).choices[0].prompt_logprobs
    assert len(scores[1]) == 512


def test_text_goes_to_tokens_and_back_as_generation_sees_it(guarded):
    def post(route, **body):
        return guarded.http.post(route, json=body).json()

    chat = post("/tokenize", messages=HI)
    assert chat["tokens"] == guarded.chat(return_token_ids=True).prompt_token_ids
    assert post("/detokenize", tokens=chat["tokens"]) == {"prompt": "Oh Hi"}
    plain = post("/tokenize", prompt=" a", return_token_strs=True)
    assert (plain["count"], plain["max_model_len"], plain["token_strs"]) == (2, 64, ["<s>", "Ġa"])
    assert post("/detokenize", tokens=[512])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"
    info = guarded.http.get("/tokenizer_info").json()
    assert (info["chat_template"], info["bos_token"]) == (OPTIONS["chat_template"], "<s>")


def test_a_template_cannot_reach_pythons_internals(guarded):
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        guarded.chat(chat_template_kwargs={"escape": True})


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 2}, range(108, 110)),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, range(10, 12)),
        ({"truncate_prompt_tokens": -1}, range(47, 110)),
    ],
)
def test_a_prompt_can_be_truncated(guarded, fields, kept):
    reply = guarded.complete(list(range(10, 110)), max_tokens=1, return_token_ids=True, **fields)
    assert reply.choices[0].prompt_token_ids == list(kept)
