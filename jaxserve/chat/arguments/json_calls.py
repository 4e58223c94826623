"""Arguments in JSON, and a call as `{"name": ..., "arguments": ...}`."""

import json
from collections.abc import Collection

from jaxserve.chat.arguments.schema import Parameters, Tools
from jaxserve.chat.lark import Grammar, literal, one_of
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Reader, Waiting
from jaxserve.text.json_grammar import json_rule

_KEYS = '"arguments"', '"parameters"'


def arguments_rule(grammar: Grammar, parameters: Parameters) -> str:
    root = parameters.root
    is_closed = root.get("additionalProperties") is False and "patternProperties" not in root
    if is_closed and not parameters.kinds:
        return '"{}"'
    return grammar.rule(json_rule(root))


def call_rule(grammar: Grammar, tools: Tools, key: str, ending: str = '"}"') -> str:
    """A call to any of the tools, with its arguments under `key`."""
    calls = (
        f"{quoted_name(name)} {after_name(grammar, parameters, key)}"
        for name, parameters in tools.items()
    )
    return grammar.rule(rf'/\{{"name": ?/ {one_of(calls)} {ending}')


def quoted_name(name: str) -> str:
    return literal(json.dumps(name, ensure_ascii=False))


def after_name(grammar: Grammar, parameters: Parameters, key: str) -> str:
    return f'/, ?"{key}": ?/ {arguments_rule(grammar, parameters)}'


def read_arguments(name: str, reply: ReplyParser) -> Waiting[bool]:
    """Returns whether they came."""
    if not (yield from reply.reader.sees("{")):
        return False
    yield from reply.read_call(name, reply.reader.pass_object(reply.add_arguments))
    return True


def read_call(names: Collection[str], reply: ReplyParser) -> Waiting[bool]:
    """Streams a call that opens with one of the names. It leaves any other text unread."""
    reader, start = reply.reader, reply.reader.mark()
    name = yield from _read_opening(names, reader)
    if name is None:
        reader.rewind(start)
        return False
    yield from read_arguments(name, reply)
    yield from reader.pass_until(["}"], lambda other_keys: None)
    return True


def read_any_call(names: Collection[str], reply: ReplyParser) -> Waiting[bool]:
    """After a marker. A client's own grammar may allow any name, and the keys in any order."""
    if (yield from read_call(names, reply)):
        return True
    reader, start, pieces = reply.reader, reply.reader.mark(), list[str]()
    yield from reader.take_run()
    yield from reader.pass_object(pieces.append)
    if call := _parse_call("".join(pieces)):
        reply.add_call(*call)
    else:
        reader.rewind(start)
    return call is not None


def _read_opening(names: Collection[str], reader: Reader) -> Waiting[str | None]:
    """All that comes before the arguments. Returns the tool's name."""
    if not (yield from reader.take_each("{")):
        return None
    start = reader.mark()
    if not (yield from reader.take_each('"type"', ":", '"function"', ",")):
        reader.rewind(start)
    if not (yield from reader.take_each('"name"', ":")):
        return None
    yield from reader.take_run()
    spellings = {json.dumps(name, ensure_ascii=False): name for name in names}
    spelling = yield from reader.take_any(spellings)
    if not (spelling and (yield from reader.take_each(","))):
        return None
    yield from reader.take_run()
    if not ((yield from reader.take_any(_KEYS)) and (yield from reader.take_each(":"))):
        return None
    yield from reader.take_run()
    return spellings[spelling] if (yield from reader.sees("{")) else None


def _parse_call(source: str) -> tuple[str, str] | None:
    """Its name and its arguments, if the text is a call."""
    try:
        call = json.loads(source, strict=False)  # Models write raw line breaks in strings.
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(name, str) and isinstance(arguments, dict):
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None
