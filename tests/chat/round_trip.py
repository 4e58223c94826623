"""Writes a reply with a chat template, and reads it back as a server would."""

import json
import re
from functools import cached_property

from tokenizers import Tokenizer as Backend

from jaxserve.chat.conversation import ChatSettings, Conversation, Tool, ToolChoice
from jaxserve.chat.events import CallArguments, CallStart, Reasoning, Text
from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS, find_format
from jaxserve.chat.turn import Turn
from jaxserve.text.grammar import GrammarCompiler
from jaxserve.text.tokenizer import Tokenizer
from tests.tiny_model import EOS, _write_tokenizer

FORMATS = [*TOOL_FORMATS.values(), *REASONING_FORMATS.values()]
MARKERS = sorted({marker for each in FORMATS for marker in each.markers})
ENDINGS = ["<|im_end|>", "</s>", "<|call|>", "<|return|>", "<|eot_id|>", "<|end_of_text|>"]
ENDINGS += ["<turn|>", "<|tool_response>", "[e~[", "</assistant>"]
QUESTION = [{"role": "user", "content": "Plan it."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "code": {"type": "string", "description": "Digits, which stay a string"},
        "days": {"type": "integer", "description": "How long", "maximum": 9},
        "extras": {
            "type": "object",
            "description": "The rest",
            "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
        },
        "is_rush": {"type": "boolean", "description": "Whether it can wait"},
    },
    "required": ["city", "days"],
}
TOOLS = [Tool(name="plan", description="Plans", parameters=SCHEMA), Tool(name="now")]
ARGUMENTS = {
    "city": "Zürich <b> {[(a, b)]}: 🦩",
    "code": "007",
    "days": 3,
    "extras": {"tags": ["x", "1"]},
    "is_rush": True,
}


class Vocabulary:
    """A small one, in which every format's markers are tokens: special ones, or not."""

    def __init__(self, folder, is_special, markers=MARKERS):
        _write_tokenizer(folder, 300)
        backend = Backend.from_file(path := str(folder / "tokenizer.json"))
        (backend.add_special_tokens if is_special else backend.add_tokens)(markers)
        backend.save(path)
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(self.tokenizer, backend.get_vocab_size(), [EOS])


class Chat:
    """A turn with the formats that are found from a template."""

    def __init__(self, vocabulary, template, choice=None, structure=None, **conversation):
        self.vocabulary, self.tokenizer = vocabulary, vocabulary.tokenizer
        self.names = find_format(TOOL_FORMATS, template), find_format(REASONING_FORMATS, template)
        self.settings = ChatSettings(
            template=template,
            variables={"enable_thinking": True, "eos_token": "</s>"},
            tool_format=TOOL_FORMATS.get(self.names[0]),
            reasoning_format=REASONING_FORMATS.get(self.names[1]),
        )
        self.conversation = Conversation(**{"messages": QUESTION, "tools": TOOLS} | conversation)
        self.turn = Turn(
            self.conversation, self.tokenizer, self.settings, choice or ToolChoice(), structure
        )

    def written(self, calls=(), content="", reasoning=None):
        """What the template makes of such a reply, after the prompt and before the turn's end."""
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message = {"role": "assistant", "content": content, "reasoning": reasoning}
        message["tool_calls"] = [
            {"id": "a" * 9, "type": "function", "function": each} for each in functions
        ]
        whole = Conversation(
            messages=[*QUESTION, message],
            tools=self.conversation.tools,
            add_generation_prompt=False,
        ).render(self.tokenizer, self.settings)[0]
        prompt = self.turn.prompt.rstrip("\n")
        assert whole.startswith(prompt), (whole[-300:], prompt[-100:])
        reply = whole[len(prompt) :].removeprefix(self.turn.prompt[len(prompt) :])
        return re.split("|".join(map(re.escape, ENDINGS)), reply)[0]

    def read(self, *pieces, finish_reason="stop"):
        """(reasoning, content, calls as (name, JSON text), finish reason)."""
        parser, reasoning, content, calls = self.turn.parser(), "", "", []
        events = [event for piece in pieces for event in parser.feed(piece)]
        *events, end = events + parser.feed("", finish_reason)
        for event in events:
            match event:
                case Reasoning(text):
                    reasoning += text
                case Text(text):
                    content += text
                case CallStart(_, _, name):
                    calls.append((name, ""))
                case CallArguments(index, text):
                    calls[index] = calls[index][0], calls[index][1] + text
        return reasoning, content, calls, end.finish_reason

    @cached_property
    def matcher(self):
        turn = self.turn
        return self.vocabulary.compiler.compile(turn.structured_outputs, turn.preamble)[1]

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        for token_id in [*self.tokenizer.encode(text, add_special_tokens=False), EOS]:
            if not matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                return False
            matcher.consume_token(token_id)
        return True

    def check_round_trip(self, calls=(), content="", reasoning=None):
        """Returns the text, and the reasoning that the template kept."""
        text = self.written(calls, content, reasoning)
        whole = self.read(text)
        thought, said, found, finish_reason = whole
        assert [(name, json.loads(each)) for name, each in found] == list(calls), (text, found)
        assert thought.strip() == (reasoning if reasoning and reasoning in text else ""), text
        assert (said.strip(), finish_reason) == (content, "stop"), text
        assert self.read(*text) == whole, text
        for at in range(len(text)):
            assert self.read(text[:at], text[at:]) == whole, (text, at)
            _, stray, begun, finish_reason = self.read(text[:at])
            assert not found or len(begun) < len(found) or stray == said, text[:at]
            for (name, arguments), (true_name, true) in zip(begun, found, strict=False):
                assert name == true_name and (arguments == true or finish_reason == "length")
        assert self.allows(text), text
        return text, thought.strip()

    def check_wrong_calls_are_rejected(self):
        for call in (
            ("plot", ARGUMENTS),
            ("plan", ARGUMENTS | {"days": 10}),
            ("plan", ARGUMENTS | {"days": "many"}),
            ("plan", ARGUMENTS | {"extras": {"tags": [1]}}),
            ("plan", ARGUMENTS | {"zone": 1}),
            ("plan", {"city": "Rome"}),
            ("now", {"days": 1}),
        ):
            text = self.written([call], reasoning="Hm.")
            # With no marker, and no tool's name, it is only text.
            is_text = call[0] == "plot" and self.names[0] in ("llama3_json", "pythonic")
            assert self.allows(text) == is_text, text
            assert not (is_text and self.read(text)[2])
