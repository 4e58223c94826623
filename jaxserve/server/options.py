"""The server's own settings, and how `jaxserve serve` spells them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.chat.template import read_chat_template
from jaxserve.errors import RequestError, StartupError
from jaxserve.utils.flags import NOT_A_FLAG, Flag, count

FAILING_SECONDS = 3
"""How long a server whose step loop has stopped says so on /health, before it exits."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none is closed as a request is sent."""

# As shells, Kubernetes, Windows and templates spell a variable.
_UNFILLED = re.compile(r".*\$\{.*\}.*|\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|%\w+%|\{\{.*\}\}")
_PREFIX = re.compile(r"(/[\w.~@+-]+)*", re.ASCII)


def _lora_modules(given: list[str]) -> tuple[tuple[str, str], ...]:
    modules: dict[str, str] = {}
    for item in given:
        name, _, path = item.partition("=")
        if item.lstrip().startswith("{"):
            name, path = map(_json("--lora-modules", item, dict).get, ("name", "path"))  # type: ignore[assignment]
        if not all(part and isinstance(part, str) for part in (name, path)):
            raise StartupError(f"--lora-modules takes NAME=PATH, or JSON with both, not {item!r}")
        if name in modules:
            raise StartupError(f"--lora-modules names {name!r} twice")
        modules[name] = path
    return tuple(modules.items())


def _origins(given: list[str]) -> tuple[str, ...]:
    """vLLM takes them as one JSON list."""
    if len(given) == 1 and given[0].startswith("["):
        given = _json("--allowed-origins", given[0], list)
    return tuple(str(origin).rstrip("/") for origin in given)


def _json(flag: str, source: str, kind: type) -> Any:
    try:
        if isinstance(value := json.loads(source), kind):
            return value
    except ValueError as error:
        raise StartupError(f"{flag} is not valid JSON: {error}") from error
    raise StartupError(f"{flag} must be a JSON {'object' if kind is dict else 'list'}")


def _keys(given: list[str]) -> tuple[str, ...]:
    return tuple(map(str.strip, given))


def _distinct(given: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(given))


def _template(source: str) -> str | None:
    return read_chat_template(source) if source else None


def _variables(source: str) -> dict[str, Any]:
    return _json("--default-chat-template-kwargs", source, dict)


def _seconds(help: str, name: str | None = None, least: float = 0) -> Flag:
    return Flag(help, "SECONDS", name, least=least, most=10**6)


def _parser(formats: Iterable[str]) -> Flag:
    help = "By default it is found from the model. none turns it off."
    return Flag(help, "|".join([*formats, "none"]))


def _root_path(given: str) -> str:
    prefix = f"/{given.strip('/')}".rstrip("/")
    if not _PREFIX.fullmatch(prefix):
        raise StartupError(f"--root-path takes a URL's path, such as /llm, not {given!r}")
    if prefix == "/v1":
        raise StartupError("--root-path is what comes before /v1, and can't be /v1 itself")
    return prefix


def _paths(given: list[str]) -> tuple[str, ...]:
    """vLLM takes them with commas between."""
    return tuple(path.strip() for path in ",".join(given).split(","))


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a model's requests are read and reported. `jaxserve run-batch` has these too."""

    model_names: Annotated[
        tuple[str, ...], Flag("Default: MODEL.", "NAME", "--served-model-name", parse=_distinct)
    ] = ()
    lora_modules: Annotated[
        tuple[tuple[str, str], ...], Flag("Adapters to serve.", "NAME=PATH", parse=_lora_modules)
    ] = ()
    chat_template: Annotated[
        str | None, Flag("A Jinja file, or the template itself.", parse=_template)
    ] = None
    template_variables: Annotated[
        dict[str, Any],
        Flag(
            "The template's variables.", "JSON", "--default-chat-template-kwargs", parse=_variables
        ),
    ] = field(default_factory=dict)
    tool_call_parser: Annotated[str | None, _parser(TOOL_FORMATS)] = None
    reasoning_parser: Annotated[str | None, _parser(REASONING_FORMATS)] = None
    logs_requests: Annotated[
        bool, Flag("Log ids, lengths and parameters; no text.", name="--enable-log-requests")
    ] = False
    otlp_traces_endpoint: Annotated[str | None, Flag("Gets a span for each request.", "URL")] = None

    def __post_init__(self) -> None:
        for name, formats in (("tool_call", TOOL_FORMATS), ("reasoning", REASONING_FORMATS)):
            if (value := getattr(self, f"{name}_parser")) not in (None, "none", *formats):
                raise StartupError(
                    f"{name}_parser must be one of {', '.join(formats)}, not {value!r}. Leave it "
                    "out to have the format found from the model, or give none to turn it off"
                )

    def names(self, model: str) -> tuple[str, ...]:
        """What clients may call the model. Replies use the first."""
        return self.model_names or (model,)

    def check_adapter_name(self, name: str, model: str) -> None:
        if not name or name in self.names(model):
            raise RequestError("lora_name", "must be a name, and not the base model's")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(ModelOptions):
    host: Annotated[str, Flag("0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, Flag("0 takes any free port.")] = 8000
    root_path: Annotated[str, Flag("The prefix that a proxy adds.", "PATH", parse=_root_path)] = ""
    api_server_count: Annotated[int, count("Processes that speak HTTP, beside the engine's.")] = 1
    ssl_certfile: Annotated[Path | None, Flag("Serves HTTPS with this certificate.", "FILE")] = None
    ssl_keyfile: Annotated[Path | None, Flag("The certificate's key.", "FILE")] = None
    api_keys: Annotated[
        tuple[str, ...], Flag("Default: $VLLM_API_KEY.", "KEY", "--api-key", parse=_keys)
    ] = field(default=(), repr=False)
    allowed_origins: Annotated[
        tuple[str, ...], Flag("For web pages.", "ORIGIN", parse=_origins)
    ] = ()
    max_queued_sequences: Annotated[
        int, count("Samples that may wait.", "--max-num-queued-reqs", least=0)
    ] = 16_384
    max_queued_tokens: Annotated[
        int, count("Their prompt tokens.", "--max-num-queued-tokens", least=0)
    ] = 2**26
    max_reply_logprobs: Annotated[int, count("The most in one request's reply.")] = 2**20
    step_timeout: Annotated[
        float | None,
        _seconds("A longer step is a hang. Default: 300, or 20 on several hosts.", least=1),
    ] = None
    drain_timeout: Annotated[float, _seconds("For open requests.", "--shutdown-timeout")] = 10
    logs_stats: Annotated[bool, Flag("No periodic line.", name="--disable-log-stats")] = True
    logs_access: Annotated[
        bool, Flag("Log each HTTP request's path and status.", name="--enable-access-log")
    ] = False
    unlogged_paths: Annotated[
        tuple[str, ...],
        Flag(
            "Paths to leave out of that log.",
            "PATH",
            "--disable-access-log-for-endpoints",
            parse=_paths,
        ),
    ] = ()
    enable_sleep_mode: Annotated[bool, Flag("With VLLM_SERVER_DEV_MODE=1, adds /sleep.")] = False
    trace_file: Annotated[
        Path | None, Flag("Lengths, times and hashes; no text.", "FILE", "--record-trace")
    ] = None
    profile_dir: Annotated[Path | None, Flag("Enables /start_profile, to here.", "DIR")] = None
    has_adapter_routes: Annotated[bool, NOT_A_FLAG] = False
    has_dev_routes: Annotated[bool, NOT_A_FLAG] = False
    replica: Annotated[int, NOT_A_FLAG] = 0
    """The `engine` label of its metrics."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host.strip():
            raise StartupError("host can't be empty: 0.0.0.0 lets other machines in")
        if not all(self.api_keys):
            raise StartupError("an API key can't be empty")
        if any(map(_UNFILLED.fullmatch, self.api_keys)):
            raise StartupError(
                "an API key looks like a variable that nothing filled in: set VLLM_API_KEY instead"
            )

    @property
    def has_sleep_routes(self) -> bool:
        return self.enable_sleep_mode and self.has_dev_routes
