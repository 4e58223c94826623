"""Engine settings as flags, and as the YAML that `jaxserve serve --config` reads."""

import json
import shlex
from dataclasses import asdict, fields
from typing import Any

import yaml

from jaxserve.config import EngineConfig

Settings = dict[str, Any]


def changed_settings(config: EngineConfig) -> Settings:
    """Those that differ from their defaults, without the model."""
    values = json.loads(json.dumps(asdict(config)))
    changed = {f.name: values[f.name] for f in fields(config)[1:] if values[f.name] != f.default}
    if speculation := changed.get("speculative_config"):
        changed["speculative_config"] = {
            k: v for k, v in speculation.items() if v not in (None, [])
        }
    return changed


def as_flags(settings: Settings) -> str:
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += f"--{flag}", value if isinstance(value, str) else json.dumps(value)
    return shlex.join(words)


def as_yaml(model: str, settings: Settings) -> str:
    entries = {"model": model} | {name.replace("_", "-"): value for name, value in settings.items()}
    return yaml.safe_dump(entries, sort_keys=False)
