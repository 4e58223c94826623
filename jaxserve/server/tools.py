"""What `tools` and `tool_choice` ask of a reply: a grammar to keep to, and a way to read it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxserve.checks import brief
from jaxserve.errors import RequestError
from jaxserve.server.schemas import ChatRequest, Tool
from jaxserve.structured_outputs import StructuredOutputsParams
from jaxserve.text.json_grammar import arguments_grammar, calls_grammar
from jaxserve.text.reply import AnswerFormat
from jaxserve.text.tool_calls import TOOL_PARSERS, read_arguments, read_json_calls


class ToolUse(NamedTuple):
    read_answer: AnswerFormat
    form: StructuredOutputsParams | None = None
    finish_reason: str = "tool_calls"


def tool_use(request: ChatRequest, parser_name: str | None) -> ToolUse | None:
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
    return ToolUse(partial(TOOL_PARSERS[parser_name], tools))


def _form(write_grammar: Callable[..., str], *arguments: object) -> StructuredOutputsParams:
    try:
        return StructuredOutputsParams(grammar=write_grammar(*arguments))
    except ValueError as error:
        raise RequestError("tools", getattr(error, "problem", f"are not JSON: {error}")) from error
