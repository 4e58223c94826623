"""The server's own settings. Each is a flag of `jaxserve serve`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from jaxserve.errors import RequestError, StartupError

FAILING_SECONDS = 3
"""How long a server whose step loop has stopped says so on /health, before it exits."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none is closed as a request is sent."""

# As shells, Kubernetes, Windows and templates spell a variable.
_UNFILLED = re.compile(r".*\$\{.*\}.*|\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|%\w+%|\{\{.*\}\}")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    model_names: tuple[str, ...] = ()
    lora_modules: tuple[tuple[str, str], ...] = ()
    """Each one's name and path."""
    has_adapter_routes: bool = False
    chat_template: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    api_server_count: int = 1
    max_queued_samples: int = 16_384
    max_queued_tokens: int = 2**26
    max_reply_logprobs: int = 2**20
    step_timeout: float = 300
    drain_timeout: float = 10
    logs_stats: bool = True
    trace_file: Path | None = None
    profile_dir: Path | None = None
    has_dev_routes: bool = False
    replica: int = 0
    """The `engine` label of its metrics."""

    def __post_init__(self) -> None:
        if not self.host.strip():
            raise StartupError("host can't be empty: 0.0.0.0 lets other machines in")
        if not all(self.api_keys):
            raise StartupError("an API key can't be empty")
        if any(map(_UNFILLED.fullmatch, self.api_keys)):
            raise StartupError(
                "an API key looks like a variable that nothing filled in: set VLLM_API_KEY instead"
            )
        for name, formats in (("tool_call", TOOL_FORMATS), ("reasoning", REASONING_FORMATS)):
            if (value := getattr(self, f"{name}_parser")) not in (None, *formats):
                allowed = ", ".join(formats)
                raise StartupError(f"{name}_parser must be one of {allowed}, not {value!r}")

    def names(self, model: str) -> tuple[str, ...]:
        """What clients may call the model. Replies use the first."""
        return self.model_names or (model,)

    def check_adapter_name(self, name: str, model: str) -> None:
        if not name or name in self.names(model):
            raise RequestError("lora_name", "must be a name, and not the base model's")
