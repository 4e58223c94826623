"""What `generation_config.json` says about sampling and about the end of a text."""

from pathlib import Path
from typing import Any

from jaxserve.errors import RequestError, StartupError
from jaxserve.models.files import read_json
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.checks import brief, is_integer

_FILE = "generation_config.json"
_ARGUMENT_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_UNLIMITED: dict[str, Any] = {"max_tokens": None}
_BAN = -100.0  # The lowest `logit_bias`.
# Options that would change the output, with the value that asks for nothing.
_NOT_IMPLEMENTED = {
    "num_beams": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "min_length"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "force_words_ids"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers"), None),
}
_INSTEAD = "give generation_config a folder with a file that lacks it, or 'vllm'"


def read_sampling_defaults(
    source: str, model_folder: Path, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Arguments of `SamplingParams`, from the place that the `generation_config` setting names."""
    path = (model_folder if source == "auto" else Path(source).expanduser()) / _FILE
    is_neutral = source == "vllm" or (source == "auto" and not path.exists())
    options, overrides = {} if is_neutral else read_json(path), overrides or {}
    if overrides.get("do_sample"):
        options["do_sample"] = True
    if unknown := overrides.keys() - {*_ARGUMENT_NAMES, "do_sample"}:
        known = ", ".join([*_ARGUMENT_NAMES, "do_sample"])
        raise StartupError(f"override_generation_config takes {known}, not {brief(unknown.pop())}")
    return _arguments(options, str(path)) | _arguments(overrides, "override_generation_config")


def _arguments(options: dict[str, Any], place: str) -> dict[str, Any]:
    for key, neutral in _NOT_IMPLEMENTED.items():
        if options.get(key) not in (None, neutral, []):
            raise StartupError(
                f"{place}: {key}={brief(options[key])} is not implemented: {_INSTEAD}"
            )
    defaults = {
        name: options[key] for key, name in _ARGUMENT_NAMES.items() if options.get(key) is not None
    }
    if options.get("do_sample") is False:
        defaults["temperature"] = 0
    if banned := _banned_tokens(options, place):
        defaults["logit_bias"] = dict.fromkeys(banned, _BAN)
    try:
        SamplingParams(**_UNLIMITED | defaults)
    except RequestError as error:
        raise StartupError(f"{place}: {error}") from error
    return defaults


def _banned_tokens(options: dict[str, Any], place: str) -> list[int]:
    try:
        words = [token for (token,) in options.get("bad_words_ids") or ()]
        return [*map(int, options.get("suppress_tokens") or ()), *map(int, words)]
    except (TypeError, ValueError):
        problem = "suppress_tokens and bad_words_ids are implemented only for single tokens"
        raise StartupError(f"{place}: {problem}: {_INSTEAD}") from None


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
