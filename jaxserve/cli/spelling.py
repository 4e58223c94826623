"""The spellings of vLLM's command line that `argparse` lacks."""

import json
import re
from argparse import Action
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.errors import StartupError

_DOTTED = re.compile(r"(--?[a-zA-Z][\w-]*)\.([\w.]+)(?:=(.*))?", re.DOTALL)


def flag_name(argument: str) -> str:
    """`--hf_overrides.a=1` names `--hf-overrides`."""
    return argument.partition("=")[0].partition(".")[0].replace("_", "-")


def flags_with_values(flags: Mapping[str, Action]) -> set[str]:
    return {name for name, action in flags.items() if action.nargs != 0}


def standard_spelling(arguments: Sequence[str], flags: Mapping[str, Action]) -> list[str]:
    """Hyphens for underscores, values that open with a hyphen, and `--flag=a b` for a list."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    value_flags = flags_with_values(flags)
    list_flags = {name for name, action in flags.items() if action.nargs == "+"}
    spelt: list[str] = []
    for argument in arguments[:end]:
        name = flag_name(argument)
        previous, has_value, _ = (spelt[-1] if spelt else "").partition("=")
        if name in flags:
            spelt.append(name + argument[len(name) :])
        elif argument.startswith("-") and previous in value_flags and not has_value:
            spelt[-1] += f"={argument}"
        elif not argument.startswith("-") and previous in list_flags and has_value:
            spelt.append(f"{previous}={argument}")
        else:
            spelt.append(argument)
    return [*_join_dotted_flags(spelt), *arguments[end:]]


def _join_dotted_flags(arguments: Sequence[str]) -> list[str]:
    """`--speculative-config.method ngram` gives a JSON flag an entry at a time."""
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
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
    return [*kept, *joined]


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return {"True": True, "False": False}.get(value, value)
