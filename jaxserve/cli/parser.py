"""Makes a command's `argparse` parser from its signature.

A parameter of a dataclass's type stands for a flag for each of its fields, and one of
`EngineConfig`'s for MODEL and every setting. A bool is a switch, and a list takes several values.
"""

import argparse
import dataclasses
import inspect
import math
from collections.abc import Callable
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from jaxserve.cli.engine_flags import add_engine_flags, read_engine_flags
from jaxserve.cli.spelling import standard_spelling
from jaxserve.config import EngineConfig
from jaxserve.utils.flags import NOT_A_FLAG, Flag

_REQUIRED = inspect.Parameter.empty


class UsageError(ValueError):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help")


class Command(Parser):
    """A function, as the command line calls it."""

    def __init__(self, function: Callable[..., Any], prog: str, add_help: bool = True) -> None:
        super().__init__(prog, function.__doc__, add_help=add_help)
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._has_positionals = any(_flag_of(each).is_positional for each in parameters)
        self._add_parameters(function)
        positionals = (action for action in self._actions if not action.option_strings)
        self.usage = " ".join(["%(prog)s", *(str(a.metavar) for a in positionals), "[flags]"])

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return {name: action for action in self._actions for name in action.option_strings}

    def run(self, arguments: list[str]) -> Any:
        spelt = standard_spelling(arguments, self.flags)
        given, unknown = self.parse_known_args(spelt)
        if unknown:  # Only a flag's name is shown, since any value may be a key.
            names = (each.partition("=")[0] for each in unknown if each.startswith("-"))
            self.error(f"unrecognized arguments: {next(names, 'a value that no flag takes')}")
        return _call(self._function, vars(given))

    def _add_parameters(self, function: Callable[..., Any]) -> None:
        for parameter in inspect.signature(function).parameters.values():
            kind, flag = _type_of(parameter), _flag_of(parameter)
            if kind is EngineConfig:
                add_engine_flags(self, is_model_required=self._has_positionals)
            elif dataclasses.is_dataclass(kind) and isinstance(kind, type):
                self._add_parameters(kind)
            elif flag is not NOT_A_FLAG:
                self._add_flag(parameter, kind, flag)

    def _add_flag(self, parameter: inspect.Parameter, kind: Any, flag: Flag) -> None:
        """One that isn't given stays out of the namespace, so the function's default applies."""
        default, is_list = parameter.default, get_origin(kind) in (list, tuple)
        options: dict[str, Any] = {"help": flag.help or ""}
        if kind is bool:
            options |= {"action": "store_const", "const": not default}
        else:
            options |= _value_options(get_args(kind)[0] if is_list else kind, flag)
            options |= {"nargs": "+", "action": "extend"} if is_list else {}
            if isinstance(default, str | int | float | PurePath) and default != "":
                options["help"] += f" Default: {default}."
        if flag.is_positional:
            self.add_argument(parameter.name, **options)
            return
        names = filter(None, [flag.name or "--" + parameter.name.replace("_", "-"), flag.short])
        options |= {"required": default is _REQUIRED, "default": argparse.SUPPRESS}
        self.add_argument(*names, dest=parameter.name, **options)


def _value_options(kind: Any, flag: Flag) -> dict[str, Any]:
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    convert: Any = str if flag.parse else kind

    def read(text: str) -> Any:
        value = convert(text)
        if flag.least is not None and not flag.least <= value <= flag.most:
            most = f" and at most {flag.most}" if flag.most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {flag.least}{most}, not {text}")
        return value

    read.__name__ = convert.__name__  # argparse names it in an error.
    usual = {int: "N", float: "X", str: "TEXT"}.get(convert, "PATH")
    return {"type": read, "metavar": flag.metavar or usual}


def _call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind, parse = _type_of(parameter), _flag_of(parameter).parse
        if kind is EngineConfig:
            arguments[name] = read_engine_flags(given)
        elif dataclasses.is_dataclass(kind) and isinstance(kind, type):
            arguments[name] = _call(kind, given)
        elif name in given:
            arguments[name] = parse(given[name]) if parse else given[name]
    return function(**arguments)


def _type_of(parameter: inspect.Parameter) -> Any:
    """Without its `Annotated`, and without `| None`."""
    kind = parameter.annotation
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if get_origin(kind) in (Union, UnionType):
        [kind] = (option for option in get_args(kind) if option is not NoneType)
    return kind


def _flag_of(parameter: inspect.Parameter) -> Flag:
    return getattr(parameter.annotation, "__metadata__", [Flag()])[0]
