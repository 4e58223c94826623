"""The commands, and how they end."""

import sys
from typing import NoReturn

import jax
import typer

from jaxserve.bench.workload import BenchError
from jaxserve.cli import bench_serve
from jaxserve.cli.bench import bench
from jaxserve.cli.config_file import flags_in, with_config_file
from jaxserve.cli.convert import convert
from jaxserve.cli.dotted_flags import join_dotted_flags
from jaxserve.cli.flag_groups import repeat_list_flags
from jaxserve.cli.plan import plan
from jaxserve.cli.process import exit_on_signals
from jaxserve.cli.serve import LIST_FLAGS, serve
from jaxserve.cli.terminal import chat, generate
from jaxserve.cli.train_drafter import train_drafter
from jaxserve.cli.tune import tune
from jaxserve.cli.vllm_flags import without_vllm_flags
from jaxserve.errors import EngineStoppedError, InputFileError, RequestError, StartupError
from jaxserve.utils.logs import set_up_logging

app = typer.Typer(
    help="An LLM inference engine and OpenAI-compatible server on JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
for command in (serve, generate, chat, plan, tune, convert, train_drafter):
    app.command()(command)
app.add_typer(bench, name="bench")


def main() -> None:
    set_up_logging()
    exit_on_signals()
    try:
        app(_for_typer(sys.argv[1:]), prog_name="jaxserve")
    except (StartupError, RequestError, EngineStoppedError, InputFileError, BenchError) as error:
        _fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        detail = str(error).partition("\n")[0] or "on the host"
        _fail(
            f"out of memory ({detail}): lower --kv-cache-memory-bytes or --max-num-batched-tokens"
        )


def _for_typer(arguments: list[str]) -> list[str]:
    if arguments[:1] != ["serve"]:
        return repeat_list_flags(join_dotted_flags(arguments), (*bench_serve.LIST_FLAGS, "--slo"))
    return serve_arguments(arguments)


def serve_arguments(arguments: list[str], as_yaml: str = "") -> list[str]:
    """What typer reads, from vLLM's spellings, a `--config` file, and more flags `as_yaml`."""
    flags = typer.main.get_command(app).commands["serve"].params  # type: ignore[attr-defined]
    takes_value = [flag.opts[0] for flag in flags if not getattr(flag, "is_flag", False)]
    plain_switches = [flag.opts[0] for flag in flags if not flag.secondary_opts]
    arguments = arguments + flags_in(as_yaml, "args", takes_value, plain_switches)
    arguments = with_config_file(arguments, takes_value, plain_switches)
    return repeat_list_flags(join_dotted_flags(without_vllm_flags(arguments)), LIST_FLAGS)


def _fail(message: str) -> NoReturn:
    print("Error:", *message.split(), file=sys.stderr)
    sys.exit(1)
