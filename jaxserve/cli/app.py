"""The commands, and how they end."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

from jaxserve.bench.workload import BenchError
from jaxserve.cli import bench, bench_serve
from jaxserve.cli.config_file import with_config_file
from jaxserve.cli.convert import convert
from jaxserve.cli.parser import Command, Parser, UsageError
from jaxserve.cli.plan import plan
from jaxserve.cli.process import exit_on_signals
from jaxserve.cli.run_batch import run_batch
from jaxserve.cli.serve import serve
from jaxserve.cli.terminal import chat, generate
from jaxserve.cli.train_drafter import train_drafter
from jaxserve.cli.tune import tune
from jaxserve.cli.vllm_flags import add_vllm_flags
from jaxserve.errors import EngineStoppedError, InputFileError, RequestError, StartupError
from jaxserve.utils.logs import set_up_logging


class Group(dict[str, "Callable[..., None] | Group"]):
    """Commands by name."""

    def __init__(self, description: str, commands: Mapping[str, Any]) -> None:
        super().__init__(commands)
        self.__doc__ = description


_BENCH = Group(
    "Measure speed.",
    {
        "serve": bench_serve.serve,
        "throughput": bench.throughput,
        "latency": bench.latency,
        "plot": bench.plot,
    },
)
_COMMANDS = Group(
    "An LLM inference engine and OpenAI-compatible server on JAX.",
    {
        "serve": serve,
        "run-batch": run_batch,
        "generate": generate,
        "chat": chat,
        "plan": plan,
        "tune": tune,
        "convert": convert,
        "train-drafter": train_drafter,
        "bench": _BENCH,
    },
)


def main() -> NoReturn:
    set_up_logging()
    exit_on_signals()
    try:
        _run(_COMMANDS, "jaxserve", sys.argv[1:])
    except UsageError as error:
        _fail(str(error), status=2)
    except (StartupError, RequestError, EngineStoppedError, InputFileError, BenchError) as error:
        _fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        detail = str(error).partition("\n")[0] or "on the host"
        _fail(
            f"out of memory ({detail}): lower --kv-cache-memory-bytes or --max-num-batched-tokens"
        )
    sys.exit(0)


def _run(target: Callable[..., None] | Group, prog: str, arguments: list[str]) -> None:
    if isinstance(target, Group):
        name = _choose(target, prog, arguments[:1])
        return _run(target[name], f"{prog} {name}", arguments[1:])
    command = Command(target, prog)
    if target in (serve, run_batch):
        add_vllm_flags(command)
        arguments = with_config_file(arguments, command)
    command.run(arguments)


def _choose(group: Group, prog: str, first: list[str]) -> str:
    """The name of a command. Anything else gets the list of them, or an error."""
    if first and (name := first[0].replace("_", "-")) in group:
        return name
    parser = Parser(prog, group.__doc__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=Parser)
    for name, command in group.items():
        commands.add_parser(name, help=command.__doc__)
    if first:
        parser.parse_args(first)
    parser.exit(2, parser.format_help())


def _fail(message: str, status: int = 1) -> NoReturn:
    print("Error:", *message.split(), file=sys.stderr)
    sys.exit(status)
