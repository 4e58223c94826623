"""jaxserve serve"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.chat.template import read_chat_template
from jaxserve.cli.dataset_flags import count
from jaxserve.cli.engine_flags import with_engine_flags
from jaxserve.cli.flag_groups import switch, text, with_flag_groups
from jaxserve.cli.process import allow_many_sockets, set_up_jax_for_hosts
from jaxserve.cli.scale_flags import ScaleFlags
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.server.options import ServerOptions as Defaults

LIST_FLAGS = ("--api-key", "--served-model-name", "--allowed-origins", "--lora-modules")
_HOSTS_STEP_TIMEOUT = 20  # It also bounds how long a dead host goes unnoticed.
_ADAPTER_ROUTES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def _seconds(help: str, least: float) -> Any:
    return typer.Option(help=help, metavar="SECONDS", min=least, max=10**6)


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    config: Annotated[Path | None, text("Flags as YAML. Those given here win.", "FILE")] = None
    host: Annotated[str, text("0.0.0.0 lets other machines in.")] = Defaults.host
    port: Annotated[int, text("0 takes any free port.", "N")] = Defaults.port
    ssl_certfile: Annotated[Path | None, text("Serves HTTPS with this certificate.", "FILE")] = None
    ssl_keyfile: Annotated[Path | None, text("The certificate's key.", "FILE")] = None
    api_key: Annotated[list[str] | None, text("Default: $VLLM_API_KEY.", "KEY...")] = None
    allowed_origins: Annotated[list[str] | None, text("For web pages.", "ORIGIN...")] = None
    served_model_name: Annotated[list[str] | None, text("Default: MODEL.", "NAME...")] = None
    lora_modules: Annotated[list[str] | None, text("Adapters to serve.", "NAME=PATH...")] = None
    chat_template: Annotated[str | None, text("A Jinja file, or the template itself.")] = None
    default_chat_template_kwargs: Annotated[str, text("The template's variables.", "JSON")] = "{}"
    tool_call_parser: Literal[*TOOL_FORMATS] | None = None  # type: ignore[valid-type]
    reasoning_parser: Literal[*REASONING_FORMATS] | None = None  # type: ignore[valid-type]
    api_server_count: Annotated[int, count("Processes that speak HTTP, beside the engine's.")] = 1
    max_num_queued_reqs: Annotated[int, count("Samples that may wait.", least=0)] = (
        Defaults.max_queued_samples
    )
    max_num_queued_tokens: Annotated[int, count("Their prompt tokens.", least=0)] = (
        Defaults.max_queued_tokens
    )
    max_reply_logprobs: Annotated[int, count("The most in one request's reply.")] = (
        Defaults.max_reply_logprobs
    )
    step_timeout: Annotated[
        float | None, _seconds("A longer step is a hang. Default: 300, or 20 on several hosts.", 1)
    ] = None
    shutdown_timeout: Annotated[float, _seconds("For open requests.", 0)] = Defaults.drain_timeout
    disable_log_stats: Annotated[bool, switch("--disable-log-stats", "No periodic line.")] = False
    record_trace: Annotated[Path | None, text("Lengths, times and hashes; no text.", "FILE")] = None
    profile_dir: Annotated[Path | None, text("Enables /start_profile, to here.", "DIR")] = None

    def options(self, engine: EngineConfig, scale: ScaleFlags) -> Defaults:
        if self.lora_modules and not engine.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora")
        usual_timeout = Defaults.step_timeout if scale.nnodes == 1 else _HOSTS_STEP_TIMEOUT
        keys = self.api_key or filter(None, [os.environ.get("VLLM_API_KEY")])
        variables = self.default_chat_template_kwargs
        return Defaults(
            host=self.host,
            port=self.port,
            ssl_certfile=self.ssl_certfile,
            ssl_keyfile=self.ssl_keyfile,
            api_keys=tuple(map(str.strip, keys)),
            allowed_origins=_origins(self.allowed_origins or []),
            model_names=tuple(dict.fromkeys(self.served_model_name or ())),
            lora_modules=_lora_modules(self.lora_modules or []),
            has_adapter_routes=os.environ.get(_ADAPTER_ROUTES, "").strip().lower() in ("1", "true"),
            chat_template=self.chat_template and read_chat_template(self.chat_template),
            template_variables=_json("--default-chat-template-kwargs", variables, dict),
            tool_call_parser=self.tool_call_parser,
            reasoning_parser=self.reasoning_parser,
            api_server_count=self.api_server_count,
            max_queued_samples=self.max_num_queued_reqs,
            max_queued_tokens=self.max_num_queued_tokens,
            max_reply_logprobs=self.max_reply_logprobs,
            step_timeout=self.step_timeout or usual_timeout,
            drain_timeout=self.shutdown_timeout,
            logs_stats=not self.disable_log_stats,
            trace_file=self.record_trace,
            profile_dir=self.profile_dir,
            has_dev_routes=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        )


@with_engine_flags
@with_flag_groups
def serve(engine: EngineConfig, *, flags: ServerFlags, scale: ScaleFlags) -> None:
    """Serve a model over OpenAI's HTTP API."""
    # The other commands work without FastAPI.
    from jaxserve.cli.replicas import serve_on_ray
    from jaxserve.server.serve import serve
    from jaxserve.server.several_hosts import serve_on_hosts

    options = flags.options(engine, scale)
    allow_many_sockets()
    if hosts := scale.hosts(engine):
        set_up_jax_for_hosts()
        serve_on_hosts(engine, options, hosts)
    elif scale.uses_ray:
        serve_on_ray(engine, options, scale)
    else:
        serve(engine, options)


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
