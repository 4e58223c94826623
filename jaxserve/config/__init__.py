"""What the user asked of an engine, and the sizes that it settled on."""

from jaxserve.config.engine import EngineConfig
from jaxserve.config.limits import Limits

__all__ = ["EngineConfig", "Limits"]
