"""/v1/responses, under OpenAI's SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.wire import CALLS, ENDS_SOON, LETTERS, SCHEMA, saying

TOOL = {"type": "function", "name": "f", "parameters": SCHEMA}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(api, extra, **fields):
    """The response, which fits the SDK's types, and has the same output streamed or not."""
    fields = {"model": api.name, "input": "Hi", "extra_body": extra} | fields
    whole = Response.model_validate(api.openai.responses.create(**fields).to_dict())
    events = list(api.openai.responses.create(stream=True, **fields))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
    assert [events[0].type, events[-1].type] == ["response.created", f"response.{whole.status}"]
    streamed = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    deltas = [""] * len(whole.output)
    for event in events:
        if event.type.endswith(".delta"):
            assert event.item_id == streamed.output[event.output_index].id
            deltas[event.output_index] += event.delta
    assert deltas == [text for _, text in contents(whole)]
    assert contents(streamed) == contents(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def contents(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_reasoning_text_and_calls_are_items_in_order(wire):
    response = respond(wire, saying(f"So{CALLS}"), tools=[TOOL], reasoning={"effort": "low"})
    (kind, thought), *rest = contents(response)
    assert (kind, set(thought), response.status) == ("reasoning", {"a"}, "completed")
    assert rest == [("message", "So"), *[("function_call", '{"n": 7}')] * 2]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens <= len(thought)
    assert len({item.call_id for item in response.output[2:]}) == 2


def test_the_sdk_gathers_a_stream_of_items_and_sends_them_back(wire):
    fields = {"model": wire.name, "tools": [TOOL], "reasoning": {"effort": "low"}}
    with wire.openai.responses.stream(
        input="Hi", extra_body=saying(f"So{CALLS}"), **fields
    ) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    items = [{"role": "user", "content": "Hi"}, *first.output]
    for call in first.output[2:]:
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": "7"})
    second = wire.openai.responses.create(input=items, extra_body=saying("Done"), **fields)
    assert second.output_text == "Done"
    assert second.usage.input_tokens > first.usage.total_tokens


def test_a_reply_that_is_cut_short_is_incomplete_and_a_second_one_is_cached(wire):
    first, second = (respond(wire, LETTERS, input="7" * 40, max_output_tokens=3) for _ in "12")
    assert (first.output_text, first.output[0].status) == ("aaa", "incomplete")
    assert first.incomplete_details.reason == "max_output_tokens"
    assert first.usage.total_tokens == first.usage.input_tokens + 3
    cached = [r.usage.input_tokens_details.cached_tokens for r in (first, second)]
    assert cached[0] < 32 <= cached[1] < first.usage.input_tokens


def test_the_sdk_parses_an_answer_whole_and_streamed(wire):
    class Answer(pydantic.BaseModel):
        city: Literal["Rome"]

    fields = {"model": wire.name, "input": "Hi", "text_format": Answer, "extra_body": ENDS_SOON}
    assert wire.openai.responses.parse(**fields).output_parsed == Answer(city="Rome")
    with wire.openai.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == Answer(city="Rome")


def test_a_function_of_a_namespace_is_called_by_both_names(wire):
    tools = [TOOL, {"type": "namespace", "name": "ns", "description": "", "tools": [TOOL]}]
    choice = {"type": "function", "name": "f", "namespace": "ns"}
    [call] = respond(wire, ENDS_SOON, tools=tools, tool_choice=choice).output
    assert (call.namespace, call.name, json.loads(call.arguments)["n"]) == ("ns", "f", 7)


def test_what_agents_send_and_changes_nothing_is_accepted(wire, caplog):
    fields = {"store": True, "include": ["reasoning.encrypted_content"], "tools": [], "user": "me"}
    fields |= {"metadata": {"a": "b"}, "prompt_cache_key": "k", "truncation": "disabled"}
    fields |= {"reasoning": {"summary": "auto"}, "text": {"format": {"type": "text"}}}
    fields |= {"background": False, "top_logprobs": 0, "previous_response_id": None}
    hidden = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    items = [hidden, {"role": "user", "content": "Hi"}]
    response = respond(wire, LETTERS, input=items, max_output_tokens=1, **fields)
    assert (response.metadata, response.store) == ({"a": "b"}, False)
    assert response.usage.input_tokens == respond(wire, ENDS_SOON).usage.input_tokens
    assert "unknown" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("previous_response_id", "resp_1", "keeps none"),
        ("conversation", {"id": "c"}, "keeps none"),
        ("background", True, "not supported"),
        ("truncation", "auto", "truncate_prompt_tokens"),
        ("include", ["message.output_text.logprobs"], "logprobs"),
        ("n", 2, "not supported"),
        ("response_format", {"type": "json_object"}, "text.format"),
        ("tools", [TOOL, {"type": "web_search"}], "'web_search'"),
        ("tools", [{"type": "function"}], "name is required"),
        ("tool_choice", {"type": "web_search"}, "named function"),
        ("text", {"format": {"type": "json_schema"}}, "format.schema"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}, "nothing"),
        ("text", {"verbosity": "low"}, "verbosity"),
        ("max_output_tokens", 600, "maximum context length"),
        ("input", "1" * 600, "maximum context length"),
        ("input", [], "non-empty"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "'item_reference'"),
        ("input", [{"type": "function_call", "name": "f"}], "call_id"),
        ("input", [{"role": "tool", "content": "a"}], "role"),
        ("input", [{"role": "user", "content": [{"type": "input_file"}]}], "'input_file'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_done_is_refused_by_name(wire, name, value, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        wire.openai.responses.create(model=wire.name, input="Hi", extra_body={name: value})
    assert raised.value.param == name
