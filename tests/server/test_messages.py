"""/v1/messages, under Anthropic's SDK."""

import re
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from tests.server.servers import HI
from tests.server.wire import CALLS, ENDS_SOON, LETTERS, SCHEMA, saying

TOOL = {"name": "f", "input_schema": SCHEMA}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def send(api, extra, **fields):
    """The message, which fits the SDK's types, and is the same streamed or not."""
    fields = {"model": api.name, "messages": HI, "max_tokens": 200, "extra_body": extra} | fields
    whole = Message.model_validate(api.anthropic.messages.create(**fields).to_dict())
    with api.anthropic.messages.stream(**fields) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()
    assert [kinds[0], *kinds[-2:]] == ["message_start", "message_delta", "message_stop"]
    assert kinds.count("content_block_stop") == len(whole.content)
    assert all(block.signature for block in streamed.content if block.type == "thinking")
    assert gist(streamed) == gist(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def gist(message):
    names = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    blocks = [(block.type, getattr(block, names[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def count(api, messages=HI, **fields):
    counted = api.anthropic.messages.count_tokens(model=api.name, messages=messages, **fields)
    return counted.input_tokens


def test_thinking_text_and_calls_are_blocks_in_order(wire):
    message = send(wire, saying(f"So{CALLS}"), tools=[TOOL], thinking={"type": "adaptive"})
    [(kind, thought), *rest], reason, _ = gist(message)
    assert (kind, set(thought), reason) == ("thinking", {"a"}, "tool_use")
    assert rest == [("text", "So"), *[("tool_use", {"n": 7})] * 2]


def test_thinking_can_be_omitted_or_turned_off(wire):
    omitted = send(wire, saying("Hi"), thinking={"type": "adaptive", "display": "omitted"})
    assert gist(omitted) == ([("thinking", ""), ("text", "Hi")], "end_turn", None)
    off = send(wire, saying("Hi"), thinking={"type": "disabled"}, output_config={"effort": "low"})
    assert gist(off)[0] == [("text", "Hi")]


def test_a_model_that_does_not_think_takes_a_budget(tiny):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert gist(send(tiny, LETTERS, max_tokens=2, thinking=thinking))[0] == [("text", "aa")]


def test_each_way_to_stop_has_its_reason(wire):
    stopped = send(wire, saying("one;two"), stop_sequences=[";"])
    assert gist(stopped) == ([("text", "one")], "stop_sequence", ";")
    assert gist(send(wire, LETTERS, max_tokens=2)) == ([("text", "aa")], "max_tokens", None)
    long = [{"role": "user", "content": "1" * 480}]
    full = send(wire, LETTERS, messages=long, max_tokens=32000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.output_tokens == 512 - count(wire, long)


def test_a_chosen_tool_is_used(wire):
    chosen = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}}
    message = send(wire, ENDS_SOON, **chosen)
    assert (message.content[0].input["n"], message.stop_reason) == (7, "tool_use")
    one = {"type": "any", "disable_parallel_tool_use": True}
    assert [b.name for b in send(wire, ENDS_SOON, tools=[TOOL], tool_choice=one).content] == ["f"]


def test_a_call_that_is_cut_short_keeps_its_whole_values(wire):
    call = '<tool_call>{"name": "f", "arguments": {"n": 7, "s": "' + "1" * 200
    cut = send(wire, saying(call), tools=[TOOL], max_tokens=100)
    assert gist(cut) == ([("tool_use", {"n": 7})], "max_tokens", None)


def test_the_counts_of_input_add_up_to_what_count_tokens_says(wire):
    fields = {"system": "2" * 40, "tools": [TOOL], "thinking": {"type": "adaptive"}}
    usage = [send(wire, LETTERS, max_tokens=1, **fields).usage for _ in "12"][-1]
    assert usage.cache_read_input_tokens > usage.input_tokens > 0
    assert usage.cache_read_input_tokens + usage.input_tokens == count(wire, **fields)
    assert count(wire, [{"role": "user", "content": "1" * 600}]) > 600


def test_an_answer_keeps_to_its_format(wire):
    class Answer(pydantic.BaseModel):
        city: Literal["Rome", "Oslo"]

    schema = Answer.model_json_schema() | {"additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": schema}}
    assert Answer.model_validate_json(send(wire, ENDS_SOON, output_config=config).content[0].text)


def test_what_agents_send_and_changes_nothing_is_accepted(wire, caplog):
    note = {"type": "text", "text": "x-anthropic-billing-header: cch=1"}
    system = [note, {"type": "text", "text": "Be brief", **EPHEMERAL}]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi", **EPHEMERAL}]}]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    message = wire.anthropic.beta.messages.create(
        model=wire.name,
        max_tokens=1,
        system=system,
        messages=messages,
        tools=[TOOL | EPHEMERAL],
        metadata={"user_id": "me"},
        stop_sequences=[],
        extra_body={"context_management": edits, "cache_salt": "fresh"},
    )
    assert message.usage.input_tokens == count(wire, system="Be brief", tools=[TOOL])
    assert "unknown" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("max_tokens", None, "max_tokens is required"),
        ("max_tokens", 0, "max_tokens"),
        ("stop_sequences", [""], "stop_sequences"),
        ("tools", [{"type": "web_search_20250305", "name": "s"}], "'web_search_20250305'"),
        ("mcp_servers", [{"name": "a"}], "mcp_servers is not supported"),
        ("context_management", {"edits": [{"type": "compact"}]}, "context_management"),
        ("tool_choice", {"type": "tool"}, "tool_choice takes a name"),
        ("tool_choice", {"type": "any"}, "tool_choice needs tools"),
        ("thinking", {"type": "enabled", "budget_tokens": -1}, "thinking.budget_tokens"),
        ("system", [{"type": "image"}], "system can't hold .*'image'"),
        ("messages", [], "non-empty"),
        ("messages", [{"role": "tool", "content": "a"}], "role"),
        ("messages", [{"role": "user", "content": [{"type": "document"}]}], "'document'"),
        ("messages", [{"role": "user", "content": [{"type": "tool_result"}]}], "lacks a field"),
        ("messages", [{"role": "user", "content": "1" * 600}], "prompt is too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_done_is_refused_in_anthropics_shape(wire, name, value, cause):
    with pytest.raises(anthropic.BadRequestError) as raised:
        send(wire, {name: value})
    message = raised.value.body["error"]["message"]
    error = {"type": "invalid_request_error", "message": message}
    assert raised.value.body == {"type": "error", "error": error}
    assert re.search(cause, message)
