import json
import uuid

import pytest

from tests.reference import SMOLLM_CASES, TINY_CASES
from tests.server.servers import CAT, FRANCE, FRANCE_IDS, force, strict_json

BFLOAT16_BOUND = 0.25


def both_ways(api, prompt, **fields):
    """The unstreamed choice, once a stream has joined to the same."""
    [whole] = api.complete(prompt, **fields).choices
    parts = [chunk.choices[0] for chunk in api.complete(prompt, stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
        whole.finish_reason
    ]
    assert parts[-1].stop_reason == whole.stop_reason
    return whole


def test_reply_has_openais_shape(api):
    reply = api.complete(FRANCE, max_tokens=2, request_id="mine")
    assert (reply.id, reply.object, reply.model) == ("cmpl-mine", "text_completion", api.name)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" Paris.", "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 2, 7)


def test_stream_is_framed_as_events(api):
    body = {"prompt": FRANCE, "max_tokens": 2, "stream": True, "request_id": "loses"}
    response = api.http.post("/v1/completions", json=body, headers={"X-Request-Id": "wins"})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert {strict_json(event.removeprefix("data: "))["id"] for event in events} == {"cmpl-wins"}


@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop_reason"),
    [
        (CAT | {"stop": " cat cat cat", "max_tokens": 9}, "", "stop", " cat cat cat"),
        (CAT | {"stop": ["cat dog"]}, " cat cat cat", "length", None),
        (CAT | {"stop": "at", "include_stop_str_in_output": True}, " cat", "stop", "at"),
        (CAT | {"stop_token_ids": [2644]}, "", "stop", 2644),
        (force(10813) | {"max_tokens": 1}, "\ufffd", "length", None),
        (force(24211), "\ufffd" * 3, "length", None),
        (force(7042) | {"max_tokens": 1}, " Paris", "length", None),
        (force(7042) | {"max_tokens": 1, "echo": True}, FRANCE + " Paris", "length", None),
        (force(1) | {"skip_special_tokens": False}, "<|im_start|>" * 3, "length", None),
        (CAT | {"max_tokens": 2.0, "top_k": -1.0}, " cat cat", "length", None),
        ({"allowed_token_ids": [2644]}, " cat cat cat", "length", None),
        ({"max_tokens": 0, "echo": True}, FRANCE, "length", None),
    ],
)
def test_text_is_the_same_streamed_or_not(api, fields, text, reason, stop_reason):
    choice = both_ways(api, FRANCE, **{"max_tokens": 3} | fields)
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, reason, stop_reason)


@pytest.mark.parametrize(
    ("fields", "count"), [({}, 1), ({"min_tokens": 5}, 6), ({"ignore_eos": True}, 10)]
)
def test_end_of_text_can_be_put_off(api, fields, count):
    assert (
        api.complete(FRANCE, max_tokens=10, **force(2), **fields).usage.completion_tokens == count
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-12},
        {"temperature": 1e-40},
        {"temperature": 5e-324},
        {"temperature": 1, "top_p": 1e-12},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "min_p": 1},
    ],
)
def test_extreme_settings_are_greedy(api, fields):
    response = api.post("completions", {"prompt": FRANCE, "max_tokens": 2, "logprobs": 1} | fields)
    [choice] = strict_json(response.text)["choices"]
    assert choice["text"] == " Paris."
    assert all(-5 < logprob < 0 for logprob in choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(api, max_tokens):
    fields = {"echo": True, "logprobs": 5, "max_tokens": max_tokens, "temperature": 1, "top_k": 1}
    reply = strict_json(api.post("completions", {"prompt": [FRANCE_IDS]} | fields).text)
    [choice] = reply["choices"]
    scores, count = choice["logprobs"], 5 + max_tokens
    assert choice["text"] == "".join(scores["tokens"]) == FRANCE + " Paris" * max_tokens
    assert scores["text_offset"] == [0, 3, 11, 14, 21, 24][:count]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    expected = SMOLLM_CASES["short"].prompt_logprobs
    assert scores["token_logprobs"][1:5] == pytest.approx(expected, abs=BFLOAT16_BOUND)
    for at in range(1, count):
        assert scores["top_logprobs"][at][scores["tokens"][at]] == scores["token_logprobs"][at]
        assert len(scores["top_logprobs"][at]) in (5, 6)
    assert reply["usage"]["completion_tokens"] == max_tokens


def test_streamed_logprobs_join_to_the_whole_for_every_choice(tiny):
    fields = {"echo": True, "logprobs": 2, "n": 3, "temperature": 1, "seed": 1, "max_tokens": 5}
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    prompts = ["one prompt", "and another"]
    whole = tiny.complete(prompts, **fields).choices
    parts = [chunk.choices[0] for chunk in tiny.complete(prompts, stream=True, **fields)]
    assert [choice.index for choice in whole] == list(range(6))
    assert len({tuple(choice.token_ids) for choice in whole}) == 6
    for choice in whole:
        own = [part for part in parts if part.index == choice.index]
        assert choice.text.startswith(prompts[choice.index // 3])
        assert "".join(part.text for part in own) == choice.text
        assert own[0].prompt_token_ids == choice.prompt_token_ids
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        names = [f"token_id:{token}" for token in choice.prompt_token_ids + choice.token_ids]
        assert choice.logprobs.tokens == names
        for name in ("tokens", "text_offset", "token_logprobs"):
            joined = [value for part in own for value in getattr(part.logprobs, name)]
            assert joined == pytest.approx(getattr(choice.logprobs, name), abs=1e-4)


def test_logprobs_match_transformers_across_chunks_and_preemption(tiny):
    cases = [case for case in TINY_CASES.values() if len(case.prompt_token_ids) <= 64]
    cases *= 2
    preemptions = tiny.metrics()["num_preemptions_total"]
    prompts = [case.prompt_token_ids for case in cases]
    reply = tiny.complete(
        prompts, max_tokens=64, logprobs=3, prompt_logprobs=1, echo=True, return_token_ids=True
    )
    assert tiny.metrics()["num_preemptions_total"] > preemptions
    for case, choice in zip(cases, reply.choices, strict=True):
        assert choice.token_ids[: len(case.token_ids)] == case.token_ids
        expected = [None, *case.prompt_logprobs, *(top[0] for top in case.top_logprobs)]
        assert choice.logprobs.token_logprobs[: len(expected)] == pytest.approx(expected, abs=1e-3)
        first, *positions = choice.prompt_logprobs
        assert first is None
        rows = zip(positions, case.prompt_token_ids[1:], case.prompt_logprobs, strict=True)
        for position, token, logprob in rows:
            own = position.pop(str(token))
            assert own["logprob"] == pytest.approx(logprob, abs=1e-3)
            assert [other["rank"] for other in position.values()] == [1] * (own["rank"] > 1)


def test_cached_tokens_are_summed_over_prompts_and_kept_apart_by_salt(api):
    def cached(salt):
        prompts = [[100] * 33, [200] * 17]
        usage = api.complete(prompts, max_tokens=1, cache_salt=salt).usage
        assert usage.prompt_tokens == 50
        return usage.prompt_tokens_details.cached_tokens

    salt = uuid.uuid4().hex
    assert [cached(salt), cached(salt), cached(salt + "other")] == [0, 48, 0]


def test_special_tokens_are_added_unless_declined(tiny):
    def ids(**fields):
        reply = tiny.complete("Hi", max_tokens=1, return_token_ids=True, **fields)
        return reply.choices[0].prompt_token_ids

    assert ids() == [1, *ids(add_special_tokens=False)]


def test_request_beats_generation_config(tiny):
    def tokens(prompt="Hi", **fields):
        body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | fields
        return tiny.post("completions", body).json()["choices"][0]["token_ids"]

    by_default = tokens(temperature=None)
    assert len(by_default) == 100
    assert tokens(temperature=0, max_tokens=20) == by_default[:20]
    assert tokens(temperature=2, max_tokens=20, seed=0) != by_default[:20]
    assert len(tokens([7] * 120)) == 8


def test_max_tokens_is_16_by_default(api):
    assert api.complete(FRANCE, **CAT).usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("length", "max_tokens", "status"), [(127, 1, 200), (128, 0, 200), (128, 1, 400), (129, 0, 400)]
)
def test_window_can_be_filled_exactly(tiny, length, max_tokens, status):
    body = {"prompt": [7] * length, "max_tokens": max_tokens, "echo": True, "logprobs": 0}
    assert tiny.post("completions", body).status_code == status


def test_large_body_is_served_and_checked_like_a_small_one(tiny):
    def post(prompt):
        return tiny.post(
            "completions", json.dumps({"prompt": prompt, "max_tokens": 2}) + " " * 9999
        )

    assert (
        post("Hi").json()["choices"][0]["text"] == tiny.complete("Hi", max_tokens=2).choices[0].text
    )
    assert post("Hi" * 999).json()["error"]["param"] == "prompt"


def test_text_offsets_index_the_text(tiny):
    """The tokenizer adds a BOS, and spells the flamingo in four tokens."""
    options = {"echo": True, "logprobs": 0, "max_tokens": 1, "return_tokens_as_token_ids": True}
    [choice] = tiny.complete("z🦩z", **options).choices
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 1, 2, 3]
