import pytest


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": ["a"] * 5, "n": 1024}, "n"),
        ({"prompt": ["a"] * 4097}, "prompt"),
        ({"prompt": "a", "stop": ["b"] * 257}, "stop"),
        ({"prompt": "a", "stop": "b" * 1025}, "stop"),
    ],
)
def test_a_request_past_a_limit_is_refused(tiny, body, field):
    response = tiny.post("completions", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
