"""What `tools` and `tool_choice` ask of a reply: a grammar to keep to, and a way to read it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.forms import requested_form
from jaxserve.server.schemas import ChatRequest, Tool
from jaxserve.text.json_grammar import (
    arguments_grammar,
    bare_calls_or_text_grammar,
    calls_grammar,
    calls_or_json_grammar,
    tagged_calls_grammar,
)
from jaxserve.text.reasoning import THINK_CLOSE, THINK_OPEN
from jaxserve.text.reply import AnswerFormat
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tool_calls import (
    CALL_MARKERS,
    PYTHON_TAG,
    TOOL_PARSERS,
    read_arguments,
    read_json_calls,
)
from jaxserve.utils.checks import brief

_ANY_OBJECT = {"additionalProperties": True}


class ToolUse(NamedTuple):
    read_answer: AnswerFormat
    form: StructuredOutputsParams | None = None
    finish_reason: str = "tool_calls"
    covers_thought: bool = False
    """Whether a thought is, to the form, text like any other."""
    opening: str | None = None
    """What opens a call anywhere in the text, even in a thought."""


def tool_use(request: ChatRequest, parser_name: str | None, tokenizer: Tokenizer) -> ToolUse | None:
    tools = {tool.function.name: tool.function.parameters for tool in request.tools}
    choice = request.tool_choice
    if len(tools) < len(request.tools):
        raise RequestError("tools", "must each have a name of their own")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise RequestError("tool_choice", "needs tools")
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in tools:
            raise RequestError("tool_choice", f"names {brief(name)}, which is not among tools")
        return ToolUse(partial(read_arguments, name), _form(arguments_grammar, tools[name]), "stop")
    if choice == "required":
        form = _form(calls_grammar, tools, request.parallel_tool_calls)
        return ToolUse(partial(read_json_calls, tools), form)
    if parser_name is None:
        advice = 'start the server with --tool-call-parser, or use "required" or a named tool'
        raise RequestError("tool_choice", f'is "auto", the default with tools: {advice}')
    return _as_the_model_likes(request, parser_name, tokenizer)


def _as_the_model_likes(request: ChatRequest, parser_name: str, tokenizer: Tokenizer) -> ToolUse:
    """Only a strict tool's arguments are held to its schema."""
    functions = [tool.function for tool in request.tools]
    tools = {f.name: f.parameters if f.strict else _ANY_OBJECT for f in functions}
    opening = CALL_MARKERS[0] if parser_name == "hermes" else None
    use = ToolUse(partial(TOOL_PARSERS[parser_name], tools), opening=opening)
    symbols: list[str | None] = [tokenizer.grammar_symbol(PYTHON_TAG), None]
    if opening:
        symbols = list(map(tokenizer.grammar_symbol, CALL_MARKERS))
    asked, is_strict = requested_form(request), any(function.strict for function in functions)
    if asked and request.structured_outputs:  # It is of the whole reply, calls and all.
        if is_strict:
            raise RequestError("tools", "can't be strict beside structured_outputs")
        return use
    if asked:
        return use._replace(form=_form(calls_or_json_grammar, tools, asked, *symbols))
    if not is_strict:
        return use
    if opening:
        symbols += map(tokenizer.grammar_symbol, (THINK_OPEN, THINK_CLOSE))
        return use._replace(form=_form(tagged_calls_grammar, tools, *symbols), covers_thought=True)
    return use._replace(form=_form(bare_calls_or_text_grammar, tools, symbols[0]))


def _form(write_grammar: Callable[..., str], *arguments: object) -> StructuredOutputsParams:
    try:
        return StructuredOutputsParams(grammar=write_grammar(*arguments))
    except ValueError as error:
        raise RequestError("tools", getattr(error, "problem", f"are not JSON: {error}")) from error
