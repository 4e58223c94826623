"""Reads the files in which sentence-transformers says how a model is used."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.files import ModelFiles, read_json
from jaxserve.utils.checks import brief, is_integer

MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each way to pool, with its switch in older files. Several are joined in this order."""

_MODULES = "Transformer", "Pooling", "Normalize", "LogitScore"
_MODEL, _TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


@dataclass(frozen=True, kw_only=True)
class SentenceFiles:
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    normalizes: bool = True
    max_length: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    activation: str | None = None
    """A reranker's, as the name of a class of torch."""
    answer_ids: tuple[int, ...] = ()
    """For a decoder that reranks by its logits: perhaps the token for no, and then that for yes."""


def list_modules(folder: Path) -> dict[str, str]:
    """Each module's folder, by its class."""
    if not (path := folder / "modules.json").exists():
        return {}
    try:
        listed = json.loads(path.read_bytes())
        return {module["type"].rpartition(".")[2]: str(module["path"]) for module in listed}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise StartupError(f"{path} must list modules with a type and a path: {error}") from error


def read_sentence_files(files: ModelFiles) -> SentenceFiles:
    files.fetch(_MODEL, _TRANSFORMER, "*_Pooling/config.json", "*_LogitScore/config.json")
    folder, modules = files.folder, list_modules(files.folder)
    for name in modules:
        if name not in _MODULES:
            known = ", ".join(_MODULES)
            raise StartupError(
                f"modules.json: {brief(name)} is not implemented; these are: {known}"
            )
    pooling, answers = (
        read_json(folder / modules[name] / "config.json") if name in modules else {}
        for name in ("Pooling", "LogitScore")
    )
    model, transformer, tokenizer = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in (_MODEL, _TRANSFORMER, "tokenizer_config.json")
    )
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if not (isinstance(prompts, dict) and all(isinstance(p, str | None) for p in prompts.values())):
        raise StartupError(f"{_MODEL}: prompts must map names to texts")
    if default is not None and default not in list(prompts):
        raise StartupError(f"{_MODEL}: default_prompt_name {brief(default)} is not among prompts")
    length = transformer.get("max_seq_length")
    if not (length is None or (is_integer(length) and length > 0)):
        raise StartupError(f"{_TRANSFORMER}: max_seq_length must be a positive integer")
    if length is None and is_integer(usual := tokenizer.get("model_max_length", 0)) and usual > 0:
        length = usual
    ids = answers.get("false_token_id"), answers.get("true_token_id")
    return SentenceFiles(
        modes=_modes(pooling) if "Pooling" in modules else (),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        normalizes="Normalize" in modules or "Pooling" not in modules,
        max_length=length,
        lowers_case=bool(transformer.get("do_lower_case")),
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=prompts.get(default) or "",
        activation=model.get("activation_fn"),
        answer_ids=tuple(token for token in ids if token is not None),
    )


def _modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    named = pooling.get("pooling_mode") or [mode for mode in MODES if pooling.get(MODES[mode])]
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or any(mode not in list(MODES) for mode in modes):
        raise StartupError(f"the Pooling module's mode is {brief(named)}: use {', '.join(MODES)}")
    return modes
