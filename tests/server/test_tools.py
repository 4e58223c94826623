import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from llguidance import LLParserLimits

from jaxserve.text import grammar
from tests.server.servers import HI, server_thread
from tests.tiny_model import CHAT_TEMPLATE

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}{% endif %}"
    "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments.days }}"
    "{% endfor %}{% endfor %}" + CHAT_TEMPLATE + "{{ opening }}"
)
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "adaptive": False}


@pytest.fixture(scope="module")
def both(tiny_folder):
    """Without speculation, and with it."""
    options = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "chat_template": TEMPLATE}
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 64}
    with (
        server_thread(tiny_folder, options, **sizes) as (_, plain, _),
        server_thread(tiny_folder, options, speculative_config=NGRAM, **sizes) as (_, drafting, _),
    ):
        yield plain, drafting


def reply(api, messages=HI, **fields):
    """(reasoning, content, calls, finish reason), which must be the same streamed or not."""
    fields = {"max_tokens": 300, "logit_bias": {"2": 100}} | fields
    [choice] = api.chat(messages, **fields).choices
    message = choice.message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    whole = getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason

    reasoning, content, calls, ids = "", "", [], []
    for [choice] in (chunk.choices for chunk in api.chat(messages, stream=True, **fields)):
        reasoning += getattr(choice.delta, "reasoning", "")
        content += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            if call.index == len(calls):
                calls.append([call.function.name, ""])
                ids.append(call.id)
            else:
                assert call.id is call.function.name is None
            calls[call.index][1] += call.function.arguments
    assert (reasoning, content, calls, choice.finish_reason) == whole
    assert all(ids) and len(set(ids)) == len(ids)
    return whole


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def test_a_named_tool_is_called_with_valid_arguments(both):
    def call(api, name):
        return reply(api, tools=TOOLS, tool_choice={"type": "function", "function": {"name": name}})

    plain, drafting = (call(api, "weather") for api in both)
    _, content, [[name, arguments]], reason = plain
    assert (content, name, reason, drafting) == ("", "weather", "stop", plain)
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert all(call(api, "now")[2] == [["now", "{}"]] for api in both)


def test_a_required_call_is_to_one_of_the_tools(both):
    names = set()
    for seed in range(8):
        options = {"temperature": 50, "seed": seed, "parallel_tool_calls": False}
        options["chat_template_kwargs"] = {"opening": "<think></think>"}
        _, _, [[name, arguments]], reason = reply(
            both[seed % 2], tools=TOOLS, tool_choice="required", **options
        )
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "weather" else {"const": {}})
        assert reason == "tool_calls"
        names.add(name)
    assert names == {"weather", "now"}


def test_auto_reads_calls_and_none_leaves_them(both):
    text = "So:" + '<tool_call>{"name": "now", "arguments": {}}</tool_call>' * 2
    for api in both:
        expected = "", "So:", [["now", "{}"]] * 2, "tool_calls"
        assert reply(api, tools=TOOLS, **saying(text)) == expected
    assert len(reply(api, tools=TOOLS, parallel_tool_calls=False, **saying(text))[2]) == 1
    assert reply(api, tools=TOOLS, tool_choice="none", **saying(text)) == ("", text, [], "stop")


def test_reasoning_is_kept_out_of_the_content(both):
    api, thinking = both[0], {"chat_template_kwargs": {"opening": "<think>\n"}, "max_tokens": 5}
    reasoning, content, _, _ = reply(api, **thinking, **saying("never reached"))
    assert reasoning and not content
    assert reply(api, **thinking, include_reasoning=False, logit_bias={})[:2] == ("", "")


def test_tools_and_earlier_calls_reach_the_template(both):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"days": 7}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wet"}]
    http = both[0].http
    tokens = http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    assert (
        http.post("/detokenize", json={"tokens": tokens})
        .json()["prompt"]
        .startswith("weather,nowf7")
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "--tool-call-parser"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
        ({"tools": TOOLS * 2}, "name of their own"),
        (
            {
                "tools": [
                    {"function": {"name": "f", "parameters": {"$ref": "#/x"}, "strict": True}}
                ],
                "tool_choice": "required",
            },
            "tools can't be compiled",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(tiny, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        tiny.chat(**{"tools": TOOLS} | fields)


def test_drafts_that_break_the_schema_are_never_kept(both):
    def answer(api, number):
        misleading = f'{{"city": {number}, "days": "x"}} {{"city": "Rome", "days": [{number}]}}'
        form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
        return api.complete(misleading, max_tokens=300, response_format=form).choices[0].text

    with ThreadPoolExecutor(16) as pool:
        plain, drafted = (list(pool.map(answer, [api] * 16, range(16))) for api in both)
    assert drafted == plain
    for text in plain:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert both[1].metrics()["spec_decode_num_accepted_tokens_total"] > 0


def test_a_character_of_several_tokens_is_streamed_whole(api):
    stream = api.complete("Say", stream=True, structured_outputs={"regex": "🦩鑫"})
    assert [text for chunk in stream for text in chunk.choices[0].text] == ["🦩", "鑫"]


def test_a_grammar_that_fails_as_it_is_followed_is_the_requests_fault(both, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_items_in_row=20))
    schema = {"type": "object", "properties": {f"p{i}": {"const": i} for i in range(50)}}
    with pytest.raises(openai.BadRequestError, match="too complex"):
        both[0].chat(structured_outputs={"json": schema}, max_tokens=30)
