"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from jaxserve.errors import StartupError

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "jaxserve.json", "orbax/*")


def locate(name: str, patterns: tuple[str, ...]) -> Path:
    """The folder that `name` is, or else one that holds those of its Hub files that match."""
    if name and (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except HFValidationError as error:
        raise StartupError(f"{name!r} is neither a folder nor a Hub model name") from error
    except HfHubHTTPError as error:
        raise StartupError(
            f"{name!r} is not a folder, and the Hub answered {error.response.status_code} for it: "
            "check the spelling, or run `hf auth login` if the model is gated"
        ) from error
    except LocalEntryNotFoundError as error:
        raise StartupError(
            f"{name!r} is not a folder, and the Hub did not supply it: check the spelling and the "
            "connection. If it was downloaded before, HF_HUB_OFFLINE=1 uses that copy"
        ) from error
    except OSError as error:
        raise StartupError(f"can't download {name!r}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
