"""Finds the tower that a `config.json` names."""

from jaxserve.models.config_json import Options
from jaxserve.vision.smolvlm import SmolVLMVision
from jaxserve.vision.spec import Vision

TOWERS: list[type[Vision]] = [SmolVLMVision]


def vision_family(config_json: Options) -> type[Vision] | None:
    return next((own for own in TOWERS if config_json.get("model_type") in own.model_types), None)
