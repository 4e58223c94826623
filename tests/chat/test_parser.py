import json
import random
from functools import partial

import pytest

from jaxserve.chat.events import CallArguments, CallStart, End, Reasoning, Text
from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.chat.formats.base import Thinking
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.tool_use import read_arguments

HERMES = partial(TOOL_FORMATS["hermes"].read, ["f"])
LLAMA = partial(TOOL_FORMATS["llama3_json"].read, ["f", "g"])
THINK = REASONING_FORMATS["qwen3"]
TRICKY = json.dumps({"a": 'é "}{" \\ </tool_call>', "b": {"c": [1]}}, ensure_ascii=False)
TAGGED = f'<tool_call>\n{{"name": "f", "arguments": {TRICKY}}}\n</tool_call>'
BARE = f'{{"name": "f", "parameters": {TRICKY}}}'


def parser_for(answer, thinking):
    thought = partial(THINK.read, thinking, "<tool_call>" if answer is HERMES else None)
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
    assert end == End("stop", has_calls=bool(calls))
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
        (HERMES, TAGGED[:50], None, []),
        (HERMES, "a <tool_cal", None, []),
        (LLAMA, f'<|python_tag|>{BARE}; {{"name": "g"}}\n', "", [["f", TRICKY], ["g", "{}"]]),
        (LLAMA, f"{BARE} and so on", " and so on", [["f", TRICKY]]),
        (LLAMA, ' {"name": "Ada", "parameters": {}} is a person', None, []),
        (LLAMA, f" See {BARE}", None, []),
        (LLAMA, BARE[:-1], None, []),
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


@pytest.mark.parametrize("answer", [HERMES, LLAMA, partial(read_arguments, "f"), None])
def test_any_jumble_reads_the_same_in_pieces_as_whole(answer):
    rng = random.Random(0)
    scraps = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name":"f"}', *'{}"\\ ;<a\n']
    for _ in range(150):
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


def test_text_and_calls_come_in_their_order():
    events = parser_for(HERMES, Thinking.NEVER).feed(f"a{TAGGED}b{TAGGED}", "length")
    assert list(map(type, events)) == [*[Text, CallStart, CallArguments] * 2, End]
