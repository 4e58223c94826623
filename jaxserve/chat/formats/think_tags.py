"""Thinking between `<think>` and `</think>`, at the start of a reply."""

from collections.abc import Callable

from jaxserve.chat.formats.base import ReasoningFormat, Thinking
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Reader, Waiting
from jaxserve.text.tokenizer import Tokenizer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class ThinkTags(ReasoningFormat):
    markers = THINK_OPEN, THINK_CLOSE

    def thinking_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        if ending.endswith(THINK_CLOSE):
            return Thinking.NEVER
        return Thinking.BEGUN if ending.endswith(THINK_OPEN) else Thinking.MAY

    def is_known_to(self, template: str) -> bool:
        return "think" in template

    def read(
        self, thinking: Thinking, call_opening: str | None, reply: ReplyParser
    ) -> Waiting[None]:
        """Models go from a thought straight to a tool call too, with no end to the thought."""
        reader, emit = reply.reader, reply.add_reasoning
        space = yield from reader.take_run()
        if not ((yield from reader.take(THINK_OPEN)) or thinking is Thinking.BEGUN):
            reader.text = space + reader.text
            return
        endings = [THINK_CLOSE, call_opening] if call_opening else [THINK_CLOSE]
        while True:
            ending = yield from reader.pass_until(endings, emit)
            space = yield from reader.take_run()
            if ending != call_opening:
                return
            if (yield from reader.sees("{")):
                return (yield from _read_last_calls(reader, ending + space, emit))
            emit(ending + space)  # The thought only mentions it.

    def preamble(self, thinking: Thinking, tokenizer: Tokenizer) -> str:
        opening, closing = map(tokenizer.grammar_symbol, self.markers)
        # llguidance matches a marker's own token apart from text, and text only lazily.
        thought = "thought" if closing.startswith("<[") else "thought[lazy]"
        before = f"({opening} thought SPACE?)?" if thinking is Thinking.MAY else "thought SPACE?"
        rules = [
            f"start: {before} @answer",
            f"{thought}: TEXT {closing}",
            r"TEXT: /(?s:.*)/",
            r"SPACE: /[ \t\r\n]{1,4}/",
        ]
        return "\n".join(rules)


def _read_last_calls(reader: Reader, opening: str, emit: Callable[[str], None]) -> Waiting[None]:
    """Calls are left to be read only if the reply ends with them. Otherwise they were drafts."""
    pieces = [opening]
    is_closed = yield from reader.pass_until([THINK_CLOSE], pieces.append)
    rest = "".join(pieces)
    if not is_closed and rest.rstrip().endswith(("}", opening.rstrip().removeprefix("<"))):
        reader.text = rest
    else:
        emit(rest)
        yield from reader.take_run()
