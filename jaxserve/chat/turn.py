"""One turn of a chat: what to ask of the engine, and how to read what it writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from jaxserve.chat.conversation import ChatSettings, Conversation, Tool, ToolChoice
from jaxserve.chat.formats.base import Thinking
from jaxserve.chat.parser import ReplyParser, Section
from jaxserve.chat.tool_use import ToolUse, optional_calls, required_calls, wants_calls
from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.text.tokenizer import Tokenizer


class Turn:
    """Making one checks the conversation, its tools and the choice among them.

    Args:
        conversation: what has been said, and the tools on offer.
        tokenizer: the model's.
        settings: the operator's template and reply formats.
        tool_choice: whether the model may call tools, or must.
        structure: what the answer must keep to, if the model calls none.
        structure_covers_calls: whether the structure is of the whole reply instead, calls and all.

    Attributes:
        prompt: the text to continue. Encode it without adding special tokens.
        structured_outputs: the grammar for `SamplingParams`, if the reply has one.
        preamble: what that grammar allows before the answer, for `InputProcessor.options`.
        shown_token_ids: the special tokens that the parser must see, for the request.
    """

    def __init__(
        self,
        conversation: Conversation,
        tokenizer: Tokenizer,
        settings: ChatSettings,
        tool_choice: ToolChoice,
        structure: StructuredOutputsParams | None = None,
        structure_covers_calls: bool = False,
    ) -> None:
        self._tokenizer, self._settings, self._choice = tokenizer, settings, tool_choice
        self._sections: list[Section] = []
        self.structured_outputs, self.preamble = structure, None
        tools, markers = None, list[str]()
        if wants_calls(conversation.tools, tool_choice):
            with _blaming_tools():
                tools = self._tool_use(list(conversation.tools), structure, structure_covers_calls)
                if tools.grammar:
                    self.structured_outputs = StructuredOutputsParams(grammar=tools.grammar)
        self.prompt = conversation.render(tokenizer, settings)

        reasoning, thinking = settings.reasoning_format, self._thinking(tools)
        if reasoning and thinking is not Thinking.NEVER:
            self._sections.append(
                partial(reasoning.read, thinking, tools.opening if tools else None)
            )
            markers += reasoning.markers
            if not (tools and tools.covers_thought):
                self.preamble = reasoning.preamble(thinking, tokenizer)
        if tools:
            self._sections.append(tools.read)
            markers += tools.markers
        self.shown_token_ids = tokenizer.ids_of(markers)

    def parser(self) -> ReplyParser:
        """A new one, which turns one completion's text into events."""
        return ReplyParser(self._sections, self._choice.is_parallel)

    def _tool_use(
        self,
        tools: list[Tool],
        structure: StructuredOutputsParams | None,
        structure_covers_calls: bool,
    ) -> ToolUse:
        if self._choice.mode == "required":
            return required_calls(tools, self._choice)
        if self._settings.tool_format is None:
            advice = 'start the server with --tool-call-parser, or use "required" or a named tool'
            raise RequestError("tool_choice", f'is "auto", the default with tools: {advice}')
        if structure and structure_covers_calls:
            if any(tool.is_strict for tool in tools):
                raise RequestError("tools", "can't be strict beside structured_outputs")
            structure = None
        return optional_calls(tools, self._settings.tool_format, self._tokenizer, structure)

    def _thinking(self, tools: ToolUse | None) -> Thinking:
        reasoning = self._settings.reasoning_format
        if reasoning is None:
            return Thinking.NEVER
        thinking = reasoning.thinking_after(self.prompt)
        is_held = self.structured_outputs and not (tools and tools.covers_thought)
        template = str(self._settings.template or self._tokenizer.hugging_face.chat_template)
        if is_held and thinking is Thinking.MAY and not reasoning.is_known_to(template):
            return Thinking.NEVER  # It might stumble into a thought, and would never close it.
        return thinking


@contextmanager
def _blaming_tools() -> Iterator[None]:
    """A grammar that can't be written is the fault of the schemas that went into it."""
    try:
        yield
    except RequestError as error:
        if error.field != "structured_outputs":
            raise
        raise RequestError("tools", error.problem) from error
    except ValueError as error:
        raise RequestError("tools", f"are not JSON: {error}") from error
