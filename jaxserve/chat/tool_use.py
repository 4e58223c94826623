"""What tools and a choice among them ask of a reply: a grammar to keep to, and a way to read it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxserve.chat.conversation import Tool, ToolChoice
from jaxserve.chat.formats.base import ToolFormat
from jaxserve.chat.formats.json_calls import arguments_rule, call_rules, read_bare_calls
from jaxserve.chat.parser import ReplyParser, Section
from jaxserve.chat.reader import Waiting
from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.text.json_grammar import structure_rule
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief

_ANY_OBJECT = {"additionalProperties": True}


class ToolUse(NamedTuple):
    read: Section
    grammar: str | None = None
    covers_thought: bool = False
    """Whether a thought is, to the grammar, text like any other."""
    opening: str | None = None
    """This and `markers` are the `ToolFormat`'s."""
    markers: tuple[str, ...] = ()


def wants_calls(tools: Sequence[Tool], choice: ToolChoice) -> bool:
    """Whether the reply may hold calls. Refuses a choice that the tools don't allow."""
    names = {tool.name for tool in tools}
    if len(names) < len(tools):
        raise RequestError("tools", "must each have a name of their own")
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice", "needs tools")
    if choice.name is not None and choice.name not in names:
        raise RequestError("tool_choice", f"names {brief(choice.name)}, which is not among tools")
    return choice.mode != "none" and bool(tools)


def required_calls(tools: Sequence[Tool], choice: ToolChoice) -> ToolUse:
    """A grammar leaves the model no choice of form, so this needs no format of its own."""
    schemas = {tool.name: tool.parameters for tool in tools}
    if choice.name is not None:
        grammar = f"start: {arguments_rule(schemas[choice.name])}"
        return ToolUse(partial(read_arguments, choice.name), grammar)
    start = r'start: call ("\n" call)*' if choice.is_parallel else "start: call"
    grammar = "\n".join([start, *call_rules(schemas, "parameters")])
    return ToolUse(partial(read_bare_calls, schemas), grammar)


def optional_calls(
    tools: Sequence[Tool],
    tool_format: ToolFormat,
    tokenizer: Tokenizer,
    answer: StructuredOutputsParams | None,
) -> ToolUse:
    """Calls as the model likes, or else an answer, which keeps to a JSON schema if one is given."""
    schemas = {tool.name: tool.parameters if tool.is_strict else _ANY_OBJECT for tool in tools}
    read = partial(tool_format.read, schemas)
    use = ToolUse(read, opening=tool_format.opening, markers=tool_format.markers)
    if answer:
        rules = ["start: answer | calls", f"answer: {structure_rule(answer)}"]
        return use._replace(grammar="\n".join(rules + tool_format.calls_rules(schemas, tokenizer)))
    if any(tool.is_strict for tool in tools):
        grammar = tool_format.calls_or_text_grammar(schemas, tokenizer)
        return use._replace(grammar=grammar, covers_thought=tool_format.opening is not None)
    return use


def read_arguments(name: str, reply: ReplyParser) -> Waiting[None]:
    """The whole answer is one call's arguments."""
    if (yield from reply.reader.sees("{")):
        reply.add_call(name, "")
        yield from reply.reader.pass_rest(reply.add_arguments)
