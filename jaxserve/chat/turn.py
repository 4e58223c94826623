"""One turn of a chat: what to ask of the engine, and how to read what it writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from jaxserve.chat.arguments.schema import Tools
from jaxserve.chat.conversation import ChatSettings, Conversation, ToolChoice
from jaxserve.chat.formats import REASONING_FORMATS
from jaxserve.chat.formats.base import EarlyCall, ReasoningFormat, Thinking, ToolFormat
from jaxserve.chat.lark import ANY_TEXT, Grammar, one_of
from jaxserve.chat.parser import ReplyParser, Section
from jaxserve.chat.tool_use import callable_tools, calls_in_plain_json, parameters_of
from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.text.json_grammar import structure_rule
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief

_MOST_THINKING = 2**24  # Beyond any context, and within what a grammar can count.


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
        images: the URL of each image that has a placeholder in it.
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
        self._budget = _checked_budget(conversation, settings.reasoning_format, tokenizer)
        tools = callable_tools(conversation.tools, tool_choice)
        is_required = tool_choice.mode == "required"
        if tools and not is_required and settings.tool_format is None:
            advice = 'start the server with --tool-call-parser, or use "required" or a named tool'
            raise RequestError("tool_choice", f'is "auto", the default with tools: {advice}')
        if structure and structure.json is None and structure.json_object is None:
            structure_covers_calls = True
        holds_calls = bool(tools) and (is_required or not (structure and structure_covers_calls))
        if not holds_calls and any(tool.is_strict for tool in tools):
            raise RequestError("tools", "can't be strict beside structured_outputs")

        self.prompt, self.images = conversation.render(tokenizer, settings)
        self.structured_outputs = structure
        self.preamble: str | None = None
        self._thinking = self._thinking_after_prompt(is_held=is_required or bool(structure))
        self._reasoning = None if self._thinking is Thinking.NEVER else settings.reasoning_format
        self._early_call: EarlyCall | None = None
        self._read_calls: Section | None = None
        with _blaming_tools():
            parameters = parameters_of(tools)
            if tools and settings.tool_format:
                self._read_calls = partial(settings.tool_format.read, parameters)
            if holds_calls:
                self._hold_calls(parameters, structure)
        if not holds_calls:
            self._hold_thought()
        in_use = self._reasoning, settings.tool_format if tools else None
        self.shown_token_ids = tokenizer.ids_of(m for each in in_use if each for m in each.markers)

    def parser(self) -> ReplyParser:
        """A new one, which turns one completion's text into events."""
        sections = [self._read_calls] if self._read_calls else []
        if reasoning := self._reasoning:
            thought = partial(reasoning.read, self._thinking, self._early_call)
            sections = [thought, *sections, reasoning.read_rest]
        return ReplyParser(sections, self._choice.is_parallel)

    def _thinking_after_prompt(self, is_held: bool) -> Thinking:
        reasoning = self._settings.reasoning_format
        if reasoning is None:
            return Thinking.NEVER
        thinking = reasoning.thinking_after(self.prompt)
        if is_held and thinking is Thinking.MAY and self._budget is None:
            template = self._settings.template or self._tokenizer.template_source
            if not (reasoning.is_known_to(template) or "think" in template):
                return Thinking.NEVER  # It might stumble into a thought, and would never close it.
        return thinking

    def _hold_thought(self) -> None:
        """Where no grammar for calls does."""
        if self._reasoning is None:
            return
        if self._budget is not None and self.structured_outputs is None:
            self.structured_outputs = StructuredOutputsParams(grammar=f"start: {ANY_TEXT}")
        self.preamble = self._reasoning.preamble(self._thinking, self._tokenizer, self._budget)

    def _hold_calls(self, tools: Tools, answer: StructuredOutputsParams | None) -> None:
        """One grammar for the whole reply, its thought included."""
        grammar, choice = Grammar(self._tokenizer), self._choice
        tool_format = self._settings.tool_format
        if tool_format is None:
            self._read_calls, rule = calls_in_plain_json(grammar, tools, choice)
            rule = self._as_answer(grammar, rule)
        elif choice.mode == "required":
            rule = tool_format.calls(grammar, tools, choice.is_parallel and choice.name is None)
        elif answer:
            calls = tool_format.calls_beside_json(grammar, tools, choice.is_parallel)
            rule = one_of([self._as_answer(grammar, grammar.rule(structure_rule(answer))), calls])
        else:
            rule = self._text_or_calls(grammar, tool_format, tools)
        if reasoning := self._reasoning:
            budget, early_call = self._budget, self._early_call
            rule = reasoning.thought_then(grammar, self._thinking, rule, budget, early_call)
        self.structured_outputs = StructuredOutputsParams(grammar=grammar.source(rule))

    def _text_or_calls(self, grammar: Grammar, tool_format: ToolFormat, tools: Tools) -> str:
        rule = tool_format.text_or_calls(grammar, tools, self._choice.is_parallel)
        if self._reasoning and self._budget is None:
            self._early_call = tool_format.early_call(grammar, tools)
        if self._settings.reasoning_format is None:
            # A thought is then text, but no text matches a special token: its tags must be named.
            tags = {tag for each in REASONING_FORMATS.values() for tag in each.markers}
            if special := sorted(map(grammar.marker, filter(grammar.is_special, tags))):
                return f"({ANY_TEXT} {one_of(special)})* {rule}"
        return rule

    def _as_answer(self, grammar: Grammar, rule: str) -> str:
        return self._reasoning.as_answer(grammar, rule) if self._reasoning else rule


def _checked_budget(
    conversation: Conversation, reasoning: ReasoningFormat | None, tokenizer: Tokenizer
) -> int | None:
    budget, field = conversation.thinking_budget, "thinking_token_budget"
    if budget is None:
        return None
    if budget < 0:
        raise RequestError(field, f"must be at least 0, not {budget}")
    if reasoning is None:
        raise RequestError(field, "needs a model that thinks, or --reasoning-parser")
    if not tokenizer.ids_of([reasoning.closing]):
        raise RequestError(field, f"needs a model that has one token for {reasoning.closing}")
    return min(budget, _MOST_THINKING)


@contextmanager
def _blaming_tools() -> Iterator[None]:
    """A grammar that can't be written is the fault of the schemas that went into it."""
    try:
        yield
    except RequestError as error:
        if error.field != "structured_outputs":
            raise
        raise RequestError("tools", error.problem) from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise RequestError("tools", f"have no valid JSON schema: {brief(str(error))}") from error
