"""The ways that a reply holds tool calls. Text that turns out to be no call stays content."""

import json
from collections.abc import Collection

from jaxserve.text.reader import Waiting
from jaxserve.text.reply import ReplyParser

_CALL_OPEN, _CALL_CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
CALL_MARKERS = (_CALL_OPEN, _CALL_CLOSE)


def read_hermes(names: Collection[str], reply: ReplyParser) -> Waiting[None]:
    """Calls between tags, anywhere in the text. The tags leave no doubt, so any name will do."""
    reader = reply.reader
    while (yield from reader.pass_until([_CALL_OPEN], reply.add_content)):
        space = yield from reader.take_run()
        source = yield from reader.take_object()
        if call := _parse(source):
            reply.add_call(*call)
            yield from reader.take_run()
            yield from reader.take(_CALL_CLOSE)
            yield from reader.take_run()
        else:
            reply.add_content(_CALL_OPEN + space + source)


def read_json_calls(names: Collection[str], reply: ReplyParser) -> Waiting[None]:
    """Bare objects that open the reply. Only a tool's name tells one from an answer in JSON."""
    reader = reply.reader
    before = (yield from reader.take_run()) + (yield from reader.take(PYTHON_TAG))
    while True:
        source = yield from reader.take_object()
        if not (call := _parse(source)) or call[0] not in names:
            if source or reader.text or not reply.num_calls:
                reply.add_content(before + source)
            return
        reply.add_call(*call)
        before = yield from reader.take_run(" \t\r\n;,")


def read_arguments(name: str, reply: ReplyParser) -> Waiting[None]:
    """The whole answer is one call's arguments."""
    if (yield from reply.reader.sees("{")):
        reply.add_call(name, "")
        yield from reply.reader.pass_rest(reply.add_arguments)


TOOL_PARSERS = {"hermes": read_hermes, "llama3_json": read_json_calls}


def _parse(source: str) -> tuple[str, str] | None:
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
