"""`--config FILE.yaml`: flags kept in a file."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import yaml

from jaxserve.cli.parser import Command
from jaxserve.cli.spelling import flag_name, flags_with_values
from jaxserve.errors import InputFileError
from jaxserve.utils.json_records import read_text

_BOOLEAN, _NULL = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:null"
_VARIABLE = re.compile(r"\$\{\w.*\}")


def with_config_file(arguments: Sequence[str], command: Command) -> list[str]:
    """Adds the file's flags, but for those that the arguments give themselves."""
    given = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        _, has_value, value = argument.partition("=")
        given[flag_name(argument).replace("--no-", "--")] = value if has_value else following
    if not given.get("--config"):
        return list(arguments)
    path = Path(given["--config"]).expanduser()
    return [*arguments, *flags_in(read_text(path), path, command, given)]


def flags_in(
    source: str,
    path: Path | str,
    command: Command,
    given: Collection[str] = (),
) -> list[str]:
    """`path` names the YAML in errors."""
    added, flags, takes_value = [], command.flags, flags_with_values(command.flags)
    for flag, node in _entries(source, path):
        if flag.replace("--no-", "--") in given:
            continue
        if node.tag == _NULL or node.value == []:
            if flag == "--api-key":  # Likely a secret that was never filled in.
                raise InputFileError(f"{path}: an API key can't be empty")
            continue
        if node.tag != _BOOLEAN or flag in takes_value:
            if flag != "--chat-template" and any(map(_VARIABLE.search, _values(node))):
                raise InputFileError(f"{path}: {flag} has a ${{...}}, and no variable is filled in")
            added += [f"{flag}={value}" for value in _values(node)]
        elif yaml.SafeLoader.bool_values[node.value.lower()]:
            added.append(flag)
        elif flag not in flags or f"--no-{flag[2:]}" in flags:  # A misspelling is then refused.
            added.append(f"--no-{flag[2:]}")
    return added


def _entries(source: str, path: Path | str) -> Iterator[tuple[str, yaml.Node]]:
    try:
        root = yaml.compose(source, yaml.SafeLoader)
        yaml.safe_load(source)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputFileError(f"{path} line {line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputFileError(f"{path} is not valid YAML: {error}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputFileError(f"{path} must have lines like `port: 8000`")
    seen = {"--config"}
    for key, node in root.value if root else ():
        flag = "--" + str(key.value).lstrip("-").replace("_", "-")
        if flag in seen:
            raise InputFileError(f"{path} line {key.start_mark.line + 1} gives {flag} again")
        seen.add(flag)
        yield flag, node


def _values(node: yaml.Node) -> list[str]:
    """A scalar stays as it was written: YAML would read the key 0123 as the number 83."""
    if isinstance(node, yaml.SequenceNode):
        return [value for item in node.value for value in _values(item)]
    if isinstance(node, yaml.MappingNode):
        return [json.dumps(yaml.SafeLoader("").construct_document(node), default=str)]
    return [node.value]
