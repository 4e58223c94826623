import json
import random
from functools import partial

import pytest

from jaxserve.chat.arguments.json_calls import read_arguments
from jaxserve.chat.arguments.schema import Parameters
from jaxserve.chat.events import CallArguments, CallStart, End, Reasoning, Text
from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.chat.formats.base import EarlyCall, Thinking
from jaxserve.chat.parser import ReplyParser

TOOLS = {name: Parameters(name, {"additionalProperties": True}, False) for name in "fg"}
READERS = {name: partial(each.read, TOOLS) for name, each in TOOL_FORMATS.items()}
HERMES, LLAMA = READERS["hermes"], READERS["llama3_json"]
EARLY_CALL = EarlyCall("<tool_call>", "</tool_call>", rule="")
THINK = REASONING_FORMATS["qwen3"]
TRICKY = json.dumps({"a": 'é "}{" \\ </tool_call>', "b": {"c": [1]}}, ensure_ascii=False)
TAGGED = f'<tool_call>\n{{"name": "f", "arguments": {TRICKY}}}\n</tool_call>'
BARE = f'{{"name": "f", "parameters": {TRICKY}}}'


def parser_for(answer, thinking):
    thought = partial(THINK.read, thinking, EARLY_CALL if answer is HERMES else None)
    return ReplyParser([thought] * (thinking is not Thinking.NEVER) + [answer] * bool(answer))


def parse(pieces, answer, thinking):
    parser, reasoning, content, calls = parser_for(answer, thinking), "", "", []
    events = [event for piece in pieces[:-1] for event in parser.feed(piece)]
    *events, end = events + parser.feed(pieces[-1], "stop")
    for event in events:
        match event:
            case Reasoning(text):
                assert not (content or calls)
                reasoning += text
            case Text(text):
                content += text
            case CallStart(index, _, name):
                assert index == len(calls)
                calls.append([name, ""])
            case CallArguments(index, text):
                assert index == len(calls) - 1
                calls[index][1] += text
    assert end.has_calls == bool(calls)
    return reasoning, content, calls


def every_cut(text):
    return [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]


@pytest.mark.parametrize(
    ("answer", "text", "content", "calls"),
    [
        (HERMES, f"Sure <tool. {TAGGED}\n{TAGGED}", "Sure <tool. ", [["f", TRICKY]] * 2),
        (HERMES, '<tool_call>{"arguments": {}, "name": "g"}', "", [["g", "{}"]]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call> Done', "Done", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", [["f", '{"a": 1}']]),
        (HERMES, "<tool_call> {oops}</tool_call>", None, []),
        (HERMES, TAGGED[:30], None, []),
        (HERMES, TAGGED[:47], "", [["f", TRICKY[:8]]]),
        (HERMES, "a <tool_cal", None, []),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}\n", "", [["f", TRICKY]] * 2),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", [["g", "{}"]]),
        (LLAMA, f"{BARE} and so on", " and so on", [["f", TRICKY]]),
        (LLAMA, ' {"name": "Ada", "parameters": {}} is a person', None, []),
        (LLAMA, f" See {BARE}", None, []),
        (READERS["pythonic"], "[f, g] are letters", None, []),
        (READERS["pythonic"], r"[f(a='\x41\'\d\n')]", "", [["f", r"""{"a": "A'\\d\n"}"""]]),
        (READERS["mistral"], "[TOOL_CALLS]f[CALL_ID]a1[ARGS]{}", "", [["f", "{}"]]),
        (READERS["glm45"], "Use <tool_call> tags", None, []),
        (partial(read_arguments, "f"), TRICKY, "", [["f", TRICKY]]),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(answer, text, content, calls):
    expected = "", text if content is None else content, calls
    for pieces in every_cut(text):
        assert parse(pieces, answer, Thinking.MAY) == expected, pieces


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", f"\n<think>a </b></think>\n\nHi {TAGGED}", ("a </b>", "Hi ", 1)),
        (
            "assistant\n<think>\n",
            "Use <tool_call> here</think>Hi",
            ("Use <tool_call> here", "Hi", 0),
        ),
        ("assistant\n", f"<think>I'll note it.{TAGGED}", ("I'll note it.", "", 1)),
        ("<think>\n\n</think>\n\n", "<think>a</think>", ("", "<think>a</think>", 0)),
        ("assistant\n<think>\n", f"{TAGGED}</think> Hi", (TAGGED, "Hi", 0)),
        ("assistant\n<think>\n", f"{TAGGED}?</think>{TAGGED}", (TAGGED + "?", "", 1)),
        ("assistant\n<think>\n", f"{TAGGED} is unsa", (f"{TAGGED} is unsa", "", 0)),
        ("assistant\n", " Hi <think>", ("", " Hi <think>", 0)),
        ("assistant\n", "<think>cut short</thi", ("cut short</thi", "", 0)),
    ],
)
def test_reasoning_is_split_off_wherever_the_text_is_cut(prompt, text, expected):
    for pieces in every_cut(text):
        reasoning, content, calls = parse(pieces, HERMES, THINK.thinking_after(prompt))
        assert (reasoning, content, len(calls)) == expected, pieces


SCRAPS = {
    "hermes": [
        "<tool_call>\n",
        "</tool_call>",
        '{"name":"f"}',
        '<tool_call>{"name":"f","arguments":{',
    ],
    "llama3_json": ['{"name":"f","parameters":{', '{"name":"f"}', ";"],
    "qwen3_coder": ["<tool_call><function=f><parameter=a>", "</parameter>", "</function>"],
    "gemma4": ["<|tool_call>call:f{", "<tool_call|>", '<|"|>', ":"],
    "lfm2": ["<|tool_call_start|>[f(a=", "<|tool_call_end|>", ")", "'", "]"],
    "mistral": ["[TOOL_CALLS]", "[TOOL_CALLS]f[ARGS]", "[", "]"],
}


@pytest.mark.parametrize("name", SCRAPS)
def test_any_jumble_reads_the_same_in_pieces_as_whole(name):
    rng, answer = random.Random(0), READERS[name]
    scraps = ["<think>", "</think>", *SCRAPS[name] * 2, *'{}"\\ ,<1\n']
    for _ in range(60):
        text, thinking = "".join(rng.choices(scraps, k=8)), rng.choice(list(Thinking))
        whole = parse([text], answer, thinking)
        assert all(parse(pieces, answer, thinking) == whole for pieces in every_cut(text)), text
        if thinking is Thinking.NEVER and not whole[2]:
            assert whole[1] == text


def test_text_is_released_as_soon_as_it_is_settled():
    parser = parser_for(HERMES, Thinking.MAY)
    assert parser.feed("<think>ab") == [Reasoning("ab")]
    assert parser.feed("</think>Hi <to") == [Text("Hi ")]
    assert parser.feed("p>") == [Text("<top>")]


def test_arguments_are_released_as_they_are_written():
    for name, opening in (
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nx"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x'),
        ("pythonic", "[f(a='x"),
    ):
        parser = parser_for(READERS[name], Thinking.NEVER)
        assert parser.feed(opening)[1:] == [CallArguments(0, '{"a": "x')]
        assert parser.feed("yz") == [CallArguments(0, "yz")]
        assert parser.feed("", "stop") == [End("length", has_calls=True)]


def test_text_and_calls_come_in_their_order():
    events = parser_for(HERMES, Thinking.NEVER).feed(f"a{TAGGED}b{TAGGED}", "length")
    assert list(map(type, events)) == [*[Text, CallStart, CallArguments] * 2, End]
