"""Lets commands share flags, and lets a flag take several values as it does in vLLM."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import typer

Command = Callable[..., None]


def text(help: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=help, metavar=metavar)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def with_flag_groups(command: Command) -> Command:
    """A keyword parameter whose type is a dataclass stands for a flag for each of its fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and dataclasses.is_dataclass(
            parameter.annotation
        ):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()  # type: ignore[arg-type]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run(*positional: Any, **arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            arguments[name] = group(**values)
        command(*positional, **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flag_name(argument: str) -> str:
    """`--hf_overrides.a=1` names `--hf-overrides`."""
    return argument.partition("=")[0].partition(".")[0].replace("_", "-")


def repeat_list_flags(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """`--flag a b` becomes `--flag a --flag b`, which is the only form that typer reads."""
    repeated: list[str] = []
    open_flag = None
    for argument in arguments:
        if argument.startswith("-"):
            name = argument.partition("=")[0]
            open_flag = name if name.replace("_", "-") in flags else None
        elif open_flag and repeated[-1] != open_flag:
            repeated.append(open_flag)
        repeated.append(argument)
    return repeated
