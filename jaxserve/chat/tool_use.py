"""What tools and a choice among them ask of a reply: a grammar to keep to, and a way to read it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxserve.chat.arguments.json_calls import arguments_rule, read_arguments
from jaxserve.chat.arguments.schema import Parameters, Tools
from jaxserve.chat.conversation import Tool, ToolChoice
from jaxserve.chat.formats.llama3_json import Llama3Json
from jaxserve.chat.lark import Grammar
from jaxserve.chat.parser import ReplyParser, Section
from jaxserve.chat.reader import Waiting
from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief


class ToolUse(NamedTuple):
    read: Section
    rule: str


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> list[Tool]:
    """Those that the reply may call. Refuses a choice that the tools don't allow."""
    names = {tool.name for tool in tools}
    if len(names) < len(tools) or "" in names:
        raise RequestError("tools", "must each have a name of their own")
    chosen = choice.allowed if choice.name is None else (choice.name,)
    for name in chosen or ():
        if name not in names:
            raise RequestError("tool_choice", f"names {brief(name)}, which is not among tools")
    kept = [tool for tool in tools if chosen is None or tool.name in chosen]
    if choice.mode == "required" and not kept:
        raise RequestError("tool_choice", "needs tools")
    return [] if choice.mode == "none" else kept


def parameters_of(tools: Sequence[Tool]) -> Tools:
    return {tool.name: Parameters(tool.name, tool.parameters, tool.is_strict) for tool in tools}


def calls_in_plain_json(grammar: Grammar, tools: Tools, choice: ToolChoice) -> ToolUse:
    """Required calls, from a model that has no format of its own."""
    if choice.name is not None:
        rule = arguments_rule(grammar, tools[choice.name])
        return ToolUse(partial(_read_only_arguments, choice.name), rule)
    bare = Llama3Json()
    return ToolUse(partial(bare.read, tools), bare.calls(grammar, tools, choice.is_parallel))


def _read_only_arguments(name: str, reply: ReplyParser) -> Waiting[None]:
    yield from read_arguments(name, reply)
