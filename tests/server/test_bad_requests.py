import json

import openai
import pytest

from tests.server.servers import CAT, FRANCE, HI, strict_json

GOOD = {"completions": {"prompt": FRANCE}, "chat/completions": {"messages": HI}}
FLOATS = ["temperature", "top_p", "min_p"]
FLOATS += ["presence_penalty", "frequency_penalty", "repetition_penalty"]
BAD_IDS = [-1, 49152, 2**32 + 5]
SURROGATE = "a\ud800"
BAD_FORMS = [
    *({"json": schema} for schema in ("", "[]", {"$ref": "#/nowhere"}, {"$ref": "#"})),
    {"json": {"const": float("nan")}},
    {"json_object": False},
    {"regex": "("},
    {"regex": SURROGATE},
    {"choice": []},
    {"grammar": "root ::= missing"},
    {"regex": "a", "choice": ["a"]},
    {"structural_tag": "{}"},
]

BAD_ANYWHERE = [
    *((name, value) for name in FLOATS for value in (float("nan"), float("inf"), 10**400, "1", -3)),
    *((name, [token]) for name in ("stop_token_ids", "allowed_token_ids") for token in BAD_IDS),
    *(("logit_bias", {key: 1}) for key in [*BAD_IDS, "cat", SURROGATE]),
    *((name, SURROGATE) for name in ("stop", "cache_salt", "request_id", "n")),
    *(("stop", value) for value in ("", [""], [1], 1)),
    *(("max_tokens", value) for value in (0, -1, 1.5, True, 10**30)),
    ("logit_bias", {"1": float("nan")}),
    ("n", 0),
    ("seed", 2**64),
    ("priority", "high"),
    ("prompt_logprobs", 21),
    ("cache_salt", ""),
    ("stream_options", {"include_usage": "yes"}),
    ("tools", [{"type": "web_search"}]),
    *(("response_format", {"type": kind}) for kind in ("xml", "json_schema", "structural_tag")),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}),
    ("response_format", {"json_schema": {"schema": {}}}),
    ("response_format", {"type": "json_object", "schema": {}}),
    *(("structured_outputs", form) for form in BAD_FORMS),
    *(("truncate_prompt_tokens", value) for value in (0, -2, 257)),
    ("guided_json", {}),
    ("logits_processors", ["mine"]),
    ("best_of", 2),
    ("suffix", "end"),
    ("bad_words", [""]),
    ("use_beam_search", True),
    ("chat_template", "{{ messages }}"),
]
BAD = {
    "completions": [
        *(("prompt", [token]) for token in BAD_IDS),
        *(("prompt", v) for v in (None, "", "\x04", [], [[]], [1, "a"], [1.0], 5, SURROGATE)),
        ("prompt", ["fine", ""]),
        *(("logprobs", value) for value in (-1, 21, True)),
    ],
    "chat/completions": [
        *(("messages", value) for value in (None, [], "Hi", ["Hi"], [{"content": "Hi"}])),
        *(
            ("messages", [{"role": "user", "content": content}])
            for content in (None, 5, SURROGATE, [{"type": "image_url"}], " cat" * 300)
        ),
        ("top_logprobs", 2),
        ("tool_choice", "required"),
        ("messages", [{"role": "assistant", "tool_calls": [{"arguments": "{}"}]}]),
        ("max_completion_tokens", 0),
        ("chat_template_kwargs", {"tokenize": True}),
    ],
}


def error_of(response, status=400):
    assert response.status_code == status, response.request.content
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


@pytest.mark.parametrize("route", GOOD)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_field_is_named_and_harms_no_other_request(api, route, stream):
    bystander = api.complete(FRANCE, stream=True, max_tokens=12, **CAT)
    for name, value in BAD_ANYWHERE + BAD[route]:
        error = error_of(api.post(route, GOOD[route] | {"stream": stream, name: value}))
        assert error["param"] == name
        assert error["message"].startswith(name)
        assert len(error["message"]) < 400
    assert "".join(chunk.choices[0].text for chunk in bystander) == " cat" * 12


def test_overflowing_number_is_refused(api):
    error = error_of(api.post("completions", '{"prompt": "a", "temperature": 1e999}'))
    assert error["param"] == "temperature"


def test_stream_options_need_a_stream(api):
    body = {"prompt": "a", "stream_options": {"include_usage": True}}
    assert error_of(api.post("completions", body))["param"] == "stream_options"


@pytest.mark.parametrize(
    "body", ["", "{", "[]", "null", b"\xff{}", "[" * 100_000], ids=lambda body: repr(body[:4])
)
def test_body_must_be_a_json_object(api, body):
    assert "body" in error_of(api.post("completions", body))["message"]


def test_body_must_be_sent_as_json(api):
    headers = {"Content-Type": "text/plain"}
    response = api.http.post(
        "/v1/completions", content=json.dumps({"prompt": "a"}), headers=headers
    )
    assert "application/json" in error_of(response)["message"]


def test_unknown_model_or_route_is_not_found(api):
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist") as raised:
        api.openai.chat.completions.create(model="gpt-4", messages=HI)
    assert raised.value.type == "NotFoundError"
    error_of(api.http.get("/v1/nothing"), 404)
    error_of(api.http.get("/v1/completions"), 405)


def test_options_that_ask_for_nothing_are_accepted(api):
    fields = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "best_of": 1}
    fields |= {"suffix": None, "echo": None, "user": "me", "unheard_of": 1}
    assert api.chat(max_tokens=1, **fields, **CAT).choices[0].message.content == " cat"


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 10**30},
        {"temperature": 1e300},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 5e-324},
        {"priority": -(10**30)},
        {"seed": 2**64 - 1},
        {"seed": -(2**63)},
    ],
    ids=str,
)
def test_values_past_32_bits_are_served(api, fields):
    response = api.post("completions", {"prompt": FRANCE, "max_tokens": 2, "logprobs": 1} | fields)
    assert strict_json(response.text)["choices"][0]["finish_reason"]
