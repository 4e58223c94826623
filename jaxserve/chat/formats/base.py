"""What a reply format must say: how to read a reply, and how to hold one to a grammar.

Grammars are in llguidance's dialect of Lark.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting
from jaxserve.text.json_grammar import Schema
from jaxserve.text.tokenizer import Tokenizer

ToolSchemas = Mapping[str, Schema | None]
"""Each tool's parameters, by its name."""


class Thinking(enum.Enum):
    """Whether a reply opens with a thought."""

    NEVER = enum.auto()
    MAY = enum.auto()
    BEGUN = enum.auto()


class ReasoningFormat(ABC):
    markers: tuple[str, ...] = ()
    """What the parser must see, even if it is a special token."""

    @abstractmethod
    def thinking_after(self, prompt: str) -> Thinking:
        """A chat template may open the thought for the model, or open and close it."""

    @abstractmethod
    def is_known_to(self, template: str) -> bool:
        """Whether a model with this chat template knows of thoughts."""

    @abstractmethod
    def read(
        self, thinking: Thinking, call_opening: str | None, reply: ReplyParser
    ) -> Waiting[None]:
        """Reads the thought, if there is one. It may end at a tool call's `call_opening`."""

    @abstractmethod
    def preamble(self, thinking: Thinking, tokenizer: Tokenizer) -> str:
        """A grammar of a thought, and then `@answer`."""


class ToolFormat(ABC):
    markers: tuple[str, ...] = ()
    """What the parser must see, even if it is a special token."""
    opening: str | None = None
    """What opens a call anywhere in the text, even in a thought, if anything does."""

    @abstractmethod
    def read(self, names: Collection[str], reply: ReplyParser) -> Waiting[None]:
        """Reads the calls of an answer. Text that turns out to be no call stays text."""

    @abstractmethod
    def calls_or_text_grammar(self, tools: ToolSchemas, tokenizer: Tokenizer) -> str:
        """Any text, in which each call keeps to its schema. With an `opening`, a thought too."""

    @abstractmethod
    def calls_rules(self, tools: ToolSchemas, tokenizer: Tokenizer) -> list[str]:
        """Rules that define `calls`: one or more, which no JSON answer could be taken for."""
