"""What `generation_config.json` says about sampling and about the end of a text."""

from pathlib import Path
from typing import Any

from jaxserve.checks import brief, is_integer
from jaxserve.errors import RequestError, StartupError
from jaxserve.models.files import read_json
from jaxserve.sampling_params import SamplingParams

_FILE = "generation_config.json"
_ARGUMENT_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def read_sampling_defaults(
    source: str, model_folder: Path, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Arguments of `SamplingParams`, from the place that the `generation_config` setting names."""
    path = (model_folder if source == "auto" else Path(source).expanduser()) / _FILE
    is_neutral = source == "vllm" or (source == "auto" and not path.exists())
    defaults = {} if is_neutral else _arguments(read_json(path), str(path))
    if unknown := (overrides or {}).keys() - _ARGUMENT_NAMES.keys():
        known = ", ".join(_ARGUMENT_NAMES)
        raise StartupError(f"override_generation_config takes {known}, not {brief(unknown.pop())}")
    return defaults | _arguments(overrides or {}, "override_generation_config")


def _arguments(options: dict[str, Any], place: str) -> dict[str, Any]:
    defaults = {
        name: options[key] for key, name in _ARGUMENT_NAMES.items() if options.get(key) is not None
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(f"{place}: {error}") from error
    return defaults


def read_eos_token_ids(model_folder: Path, config_json: dict[str, Any]) -> set[int]:
    path = model_folder / _FILE
    found = set()
    for options in (config_json, read_json(path) if path.exists() else {}):
        value = options.get("eos_token_id")
        token_ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(map(is_integer, token_ids)):
            raise StartupError(f"eos_token_id must be one or more integers, not {brief(value)}")
        found.update(token_ids)
    return found
