"""Finds the tower that a `config.json` names."""

from dataclasses import replace
from pathlib import Path

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.models.config_json import Options
from jaxserve.models.files import PROCESSOR_FILES, read_json
from jaxserve.models.spec import ModelSpec
from jaxserve.vision.gemma3 import Gemma3Vision
from jaxserve.vision.qwen3 import Qwen3Vision
from jaxserve.vision.smolvlm import SmolVLMVision
from jaxserve.vision.spec import Vision

TOWERS: list[type[Vision]] = [SmolVLMVision, Gemma3Vision, Qwen3Vision]


def vision_family(config_json: Options) -> type[Vision] | None:
    return next((own for own in TOWERS if config_json.get("model_type") in own.model_types), None)


def read_vision(
    config: EngineConfig, folder: Path, config_json: Options, spec: ModelSpec
) -> Vision | None:
    """None if the model is to take text alone."""
    family = vision_family(config_json)
    if family is None or not config.max_images or config.skip_tokenizer_init:
        return None
    if (settings := _processor_settings(folder)) is None:
        return None
    overrides = config.mm_processor_kwargs or {}
    try:
        vision = family.read(config_json, settings | overrides, spec)
        if overrides:
            vision.preprocessor.check(overrides)
    except StartupError as error:
        raise StartupError(f"{error}. With language_model_only, it serves text") from error
    length = max(config.max_model_len or 0, 0) or spec.max_positions
    count = 1 + sum(vision.num_tokens(size) < length for size in vision.sizes)
    return replace(vision, sizes=vision.sizes[:count])


def _processor_settings(folder: Path) -> Options | None:
    """transformers 5 saves them within the processor's."""
    own, within = (folder / name for name in PROCESSOR_FILES)
    if within.exists() and isinstance(found := read_json(within).get("image_processor"), dict):
        return found
    return read_json(own) if own.exists() else None
