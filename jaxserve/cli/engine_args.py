"""vLLM's way for a script of its own to gather an engine's settings."""

import argparse
import dataclasses
import sys
from functools import partial
from typing import Any, TypeVar

from jaxserve.cli.engine_flags import add_setting_flags, parse_setting
from jaxserve.cli.spelling import standard_spelling
from jaxserve.config import EngineConfig
from jaxserve.config.vllm_settings import IDLE_SWITCHES, own_settings

Flags = TypeVar("Flags", bound=argparse._ActionsContainer)


class EngineArgs(EngineConfig):
    """The keywords of `LLM`, checked. Pass them on with `from_engine_args`, or with `asdict`."""

    def __init__(self, model: str, **settings: Any) -> None:
        super().__init__(model=model, **own_settings(settings))

    @staticmethod
    def add_cli_args(parser: Flags) -> Flags:
        """Adds `--model` and a flag for each setting. What they parse to, `LLM` takes."""
        parser.add_argument("--model", help="Hub name, or folder of a checkpoint.")
        for field, action in add_setting_flags(parser):
            action.default = field.default
            if action.nargs is None:
                action.type = partial(parse_setting, field=field)
        for flag in IDLE_SWITCHES:
            hidden = argparse.SUPPRESS
            parser.add_argument(flag, action="store_true", default=hidden, help=hidden)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        """Leaves out the script's own flags."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


AsyncEngineArgs = EngineArgs


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It also takes underscores for hyphens, and a JSON flag an entry at a time."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = {name: action for action in self._actions for name in action.option_strings}
        spelt = standard_spelling(sys.argv[1:] if args is None else list(args), flags)
        return super().parse_known_args(spelt, namespace)
