"""Takes the flags of `vllm serve` that jaxserve has no setting for."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxserve.config import vllm_settings as vllm
from jaxserve.errors import StartupError


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """They are left out of the help. Each is noted, checked or refused as it is read."""

    def add(flag: str, nargs: int | str, act: Callable[[str, list[str]], None]) -> None:
        class Act(argparse.Action):
            def __call__(self, parser: Any, namespace: Any, values: Any, name: Any = None) -> None:
                act(flag, values)

        parser.add_argument(flag, nargs=nargs, action=Act, help=argparse.SUPPRESS)

    for flag, reason in vllm.IDLE_SWITCHES.items():
        add(flag, 0, partial(_note, reason))
        add(f"--no-{flag[2:]}", 0, partial(_note, reason))
    for flag in ("--no-enable-log-requests", "--no-enable-sleep-mode"):
        add(flag, 0, partial(_note, "it is off unless it is asked for"))
    for flag, reason in vllm.IDLE_OPTIONS.items():
        add(flag, "+" if flag.endswith("-sizes") else 1, partial(_note, reason))
    for flag in vllm.ONLY_VALUES:
        add(flag, 1, _check)
    for flag in vllm.REFUSED:
        add(flag, "*", _refuse)
    for flag in vllm.NOT_IMPLEMENTED:
        add(f"--no-{flag[2:]}", 0, partial(_note, "it is always off"))


def _note(reason: str, flag: str, values: list[str]) -> None:
    vllm.note(flag, reason)


def _check(flag: str, values: list[str]) -> None:
    vllm.check_value(flag, values[0], flag)


def _refuse(flag: str, values: list[str]) -> None:
    raise StartupError(f"{flag} {vllm.REFUSED[flag]}")
