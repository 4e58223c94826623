import pytest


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
