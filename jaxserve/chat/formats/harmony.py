"""Harmony, in which gpt-oss writes every reply.

A reply is a series of messages, each `<|start|>assistant<|channel|>name<|message|>text<|end|>`,
and the prompt has begun the first. Thoughts are in the channel `analysis`, the answer in `final`,
and remarks before a call in `commentary`. A message with `to=functions.name` in its header is a
call, and ends the reply.
"""

import re
from collections.abc import Collection

from jaxserve.chat.arguments.json_calls import arguments_rule, read_arguments
from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.formats.base import EarlyCall, ReasoningFormat, Thinking, ToolFormat
from jaxserve.chat.lark import Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Reader, Waiting

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_MARKERS = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END
_RECIPIENT = " to=functions."


class HarmonyThoughts(ReasoningFormat):
    markers = _MARKERS
    closing = _END

    def is_known_to(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def thinking_after(self, prompt: str) -> Thinking:
        return Thinking.MAY if prompt.rstrip().endswith(_START + "assistant") else Thinking.NEVER

    def read(
        self, thinking: Thinking, early_call: EarlyCall | None, reply: ReplyParser
    ) -> Waiting[None]:
        """It takes the answer's header too, and leaves any other."""
        reader = reply.reader
        if (yield from reader.sees(" to=")):
            reader.text = _START + reader.text  # So that it is seen to be a header.
        while True:
            start = reader.mark()
            header = yield from _read_header(reader)
            if _CHANNEL + "analysis" not in header or _RECIPIENT in header:
                break
            yield from reader.pass_until([_END], reply.add_reasoning)
        if _CHANNEL + "final" not in header:
            reader.rewind(start)

    def read_rest(self, reply: ReplyParser) -> Waiting[None]:
        yield from _read_messages((), reply)

    def thought_then(
        self,
        grammar: Grammar,
        thinking: Thinking,
        rest: str,
        budget: int | None,
        early_call: EarlyCall | None = None,
    ) -> str:
        if budget is None:
            return f"({_message(grammar, 'analysis', grammar.until(_END))})* {rest}"
        return f"({_message(grammar, 'analysis', grammar.tokens_until(_END, budget))})? {rest}"

    def as_answer(self, grammar: Grammar, rule: str) -> str:
        return f"{_final_header(grammar)} {rule}"


class HarmonyCalls(ToolFormat):
    markers = _MARKERS

    def is_known_to(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def read(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        yield from _read_messages(tools, reply)

    def calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """The model puts the recipient after the channel, and its template before."""
        channel = f'{grammar.marker(_CHANNEL)} ("commentary" | "analysis")'
        calls = []
        for name, parameters in tools.items():
            recipient = literal(_RECIPIENT + name)
            header = f"({channel} {recipient} | {recipient} {channel}) {_header_end(grammar)}"
            calls.append(f"{header} {arguments_rule(grammar, parameters)}")
        return one_of(calls)

    def text_or_calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        remark = _message(grammar, "commentary", grammar.until(_END))
        answer = f"{_final_header(grammar)} {grammar.text(_END)}"
        return f"({remark})? ({self.calls(grammar, tools, is_parallel)} | {answer})"


def _message(grammar: Grammar, channel: str, body: str) -> str:
    """One that another follows. `body` includes its end."""
    header = f'{grammar.marker(_CHANNEL)} "{channel}" {grammar.marker(_MESSAGE)}'
    return f'{header} {body} {grammar.marker(_START)} "assistant"'


def _final_header(grammar: Grammar) -> str:
    return f'{grammar.marker(_CHANNEL)} "final" {_header_end(grammar)}'


def _header_end(grammar: Grammar) -> str:
    content_type = f'" "? ({grammar.marker(_CONSTRAIN)} " "?)? "json"'
    return grammar.rule(f"({content_type})? {grammar.marker(_MESSAGE)}")


def _read_header(reader: Reader) -> Waiting[str]:
    """Nothing, if no header follows."""
    pieces: list[str] = []
    if (yield from reader.sees(_START)) or (yield from reader.sees(_CHANNEL)):
        pieces.append((yield from reader.pass_until([_MESSAGE], pieces.append)))
    return "".join(pieces)


def _read_messages(names: Collection[str], reply: ReplyParser) -> Waiting[None]:
    reader = reply.reader
    while (yield from reader.peek()):
        header = yield from _read_header(reader)
        recipient = header.partition(_RECIPIENT)[2]
        named = [name for name in names if re.match(re.escape(name) + "( |<|json)", recipient)]
        if named:
            yield from reader.take_run()
            yield from read_arguments(max(named, key=len), reply)
        is_thought = _CHANNEL + "analysis" in header
        yield from reader.pass_until([_END], reply.add_reasoning if is_thought else reply.add_text)
