"""What a reply format must say: how to read a reply, and how to hold one to a grammar."""

import enum
from abc import ABC, abstractmethod
from typing import NamedTuple

from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.lark import GAP, Grammar
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting
from jaxserve.text.tokenizer import Tokenizer


class Thinking(enum.Enum):
    """Whether a reply opens with a thought."""

    NEVER = enum.auto()
    MAY = enum.auto()
    BEGUN = enum.auto()


class EarlyCall(NamedTuple):
    """A call that a model may make without closing its thought. It opens a line of its own."""

    opening: str
    closing: str
    rule: str
    """For what follows the opening."""


class ReplyFormat(ABC):
    markers: tuple[str, ...] = ()
    """What the parser must see, even if it is a special token."""

    @abstractmethod
    def is_known_to(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""


class ReasoningFormat(ReplyFormat):
    closing: str
    """What ends a thought."""

    @abstractmethod
    def thinking_after(self, prompt: str) -> Thinking:
        """A chat template may open the thought for the model, or open and close it."""

    @abstractmethod
    def read(
        self, thinking: Thinking, early_call: EarlyCall | None, reply: ReplyParser
    ) -> Waiting[None]:
        """Reads the thought, if there is one."""

    def read_rest(self, reply: ReplyParser) -> Waiting[None]:
        """Reads what the thought and the calls have left."""
        yield from reply.reader.pass_rest(reply.add_text)

    @abstractmethod
    def thought_then(
        self,
        grammar: Grammar,
        thinking: Thinking,
        rest: str,
        budget: int | None,
        early_call: EarlyCall | None = None,
    ) -> str:
        """A thought of at most `budget` tokens, and then the rule `rest`."""

    def as_answer(self, grammar: Grammar, rule: str) -> str:
        """An answer that keeps to the rule, with whatever must announce it."""
        return rule

    def preamble(self, thinking: Thinking, tokenizer: Tokenizer, budget: int | None = None) -> str:
        """A grammar of a thought, and then `@answer`."""
        grammar = Grammar(tokenizer)
        answer = self.as_answer(grammar, "@answer")
        return grammar.source(self.thought_then(grammar, thinking, answer, budget))


class ToolFormat(ReplyFormat):
    @abstractmethod
    def read(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        """Reads the calls of an answer. Text that turns out to be no call stays text."""

    @abstractmethod
    def calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """One call or more, and nothing else."""

    @abstractmethod
    def text_or_calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """Any text, in which each call keeps to its tool's schema."""

    def calls_beside_json(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """Calls that no JSON answer could be taken for."""
        return self.calls(grammar, tools, is_parallel)

    def early_call(self, grammar: Grammar, tools: Tools) -> EarlyCall | None:
        return None


class MarkedFormat(ToolFormat):
    """One in which a marker, anywhere in the text, opens a block of one call or more."""

    opening: str

    @abstractmethod
    def block(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """The rule for what follows the opening."""

    @abstractmethod
    def read_block(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        """Reads what follows the opening. If it finds no call, all of that is text."""

    def is_known_to(self, template: str) -> bool:
        return self.opening in template

    def read(self, tools: Tools, reply: ReplyParser) -> Waiting[None]:
        reader, start = reply.reader, reply.reader.mark()
        space = yield from reader.take_run()
        if not (yield from reader.sees(self.opening)):
            reader.rewind(start)
            space = ""
        while (yield from reader.pass_until([self.opening], reply.add_text)):
            start, num_calls = reader.mark(), reply.num_calls
            yield from self.read_block(tools, reply)
            if reply.num_calls > num_calls:
                yield from reader.take_run()
            else:
                reader.rewind(start)
                reply.add_text(space + self.opening)
            space = ""

    def calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        block = grammar.rule(self.block(grammar, tools, is_parallel))
        marked = f"{grammar.marker(self.opening)} {block}"
        return f"({marked} {GAP})+" if is_parallel else marked

    def text_or_calls(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        block = grammar.rule(self.block(grammar, tools, is_parallel))
        marked, text = f"{grammar.until(self.opening)} {block}", grammar.text(self.opening)
        return f"({marked})* {text}" if is_parallel else f"({marked} | {text})"
