"""`--speculative-config.method ngram`: a JSON flag, given an entry at a time."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jaxserve.cli.flag_groups import flag_name
from jaxserve.errors import StartupError

_DOTTED = re.compile(r"(--[\w-]+)\.([\w.]+)(?:=(.*))?", re.DOTALL)


def join_dotted_flags(arguments: Sequence[str]) -> list[str]:
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    end = arguments.index("--") if "--" in arguments else len(arguments)
    remaining = iter(arguments[:end])
    for argument in remaining:
        if not (match := _DOTTED.fullmatch(argument)):
            kept.append(argument)
            continue
        flag, path, value = match.groups()
        if value is None and (value := next(remaining, "--")).startswith("--"):
            raise StartupError(f"{argument} needs a value")
        *parents, key = f"{flag_name(flag)}.{path}".split(".")
        entries: Any = objects
        for parent in parents:
            if not isinstance(entries := entries.setdefault(parent, {}), dict):
                raise StartupError(f"{flag}.{path}: {parent} has a value already")
        entries[key] = _json_or_text(value)
    if both := objects.keys() & set(map(flag_name, kept)):
        raise StartupError(f"give {min(both)} whole or an entry at a time, not both")
    joined = [f"{flag}={json.dumps(entries)}" for flag, entries in objects.items()]
    return [*kept, *joined, *arguments[end:]]


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value
