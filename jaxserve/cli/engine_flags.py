"""Derives a command's MODEL argument and engine flags from `EngineConfig`."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from jaxserve.cli.process import set_up_jax
from jaxserve.config import EngineConfig
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.errors import StartupError

_SETTINGS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]
_SHORT = {"--quantization": ("-q",), "--tensor-parallel-size": ("-tp",)}
_SIZE = re.compile(r"(-?\d+(?:\.\d+)?)([kmgtKMGT]?)")
_UNITS = {"": 1} | {
    suffix: base**power
    for suffixes, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, suffix in enumerate(suffixes, 1)
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter gets the `EngineConfig`, and JAX is set up for it."""

    @functools.wraps(command)
    def run(model: str | None, model_flag: str | None = None, **arguments: Any) -> None:
        if not (model := model or model_flag):
            raise StartupError("give a MODEL: a Hub name, or the folder of a checkpoint")
        settings = {field.name: _parse(arguments.pop(field.name), field) for field in _SETTINGS}
        config = EngineConfig(model=model, **settings)
        set_up_jax(config)
        command(config, **arguments)

    argument = typer.Argument(metavar="MODEL", help="Hub name, or folder of a checkpoint.")
    _, *own = inspect.signature(command).parameters.values()
    parameters = [
        _parameter("model", Annotated[str | None, argument], None),
        _parameter("model_flag", Annotated[str | None, typer.Option("--model", hidden=True)], None),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
        *map(_flag, _SETTINGS),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(field: dataclasses.Field) -> inspect.Parameter:
    help = field.metadata["help"]
    if field.type is bool:
        return _parameter(field.name, Annotated[bool, typer.Option(help=help)], field.default)
    # Values arrive as text, and `EngineConfig` says what is wrong with one.
    name = "--" + field.name.replace("_", "-")
    option = typer.Option(name, *_SHORT.get(name, ()), help=help, metavar=_metavar(field.type))
    default = None if field.default is None else str(field.default)
    return _parameter(field.name, Annotated[str | None, option], default)


def _parameter(
    name: str, annotation: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


def _metavar(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "|".join(filter(None, get_args(kind)))
    return {int: "N", float: "X", dict: "JSON", SpeculativeConfig: "JSON"}.get(
        _plain_type(kind), "TEXT"
    )


def _plain_type(kind: Any) -> Any:
    return (get_args(kind) or (kind,))[0]


def _parse(value: Any, field: dataclasses.Field) -> Any:
    """Text that isn't of the setting's type stays text."""
    kind = _plain_type(field.type)
    if value is None or kind not in _PARSERS:
        return value
    try:
        return _PARSERS[kind](value)
    except ValueError:
        return value


def _size(text: str) -> int:
    """1k is 1000 and 1K is 1024, as in vLLM."""
    match = _SIZE.fullmatch(text.replace("_", ""))
    if not match or (size := Fraction(match[1]) * _UNITS[match[2]]).denominator != 1:
        raise ValueError(text)
    return int(size)


_PARSERS: dict[type, Callable[[str], Any]] = {int: _size, float: float, dict: json.loads}
