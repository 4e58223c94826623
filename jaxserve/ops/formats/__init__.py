"""The ways that a matrix is held in memory: one file each, by the `quantization` setting's name."""

from jaxserve.ops.formats.base import WeightFormat
from jaxserve.ops.formats.floats import FLOATS
from jaxserve.ops.formats.grouped import FP8_ROWS, INT4, Grouped, Quantised
from jaxserve.ops.formats.int8 import INT8

WEIGHT_FORMATS: dict[str | None, WeightFormat] = {
    None: FLOATS,
    "int8": INT8,
    "fp8": FP8_ROWS,
    "int4": INT4,
}

__all__ = ["FLOATS", "INT4", "INT8", "WEIGHT_FORMATS", "Grouped", "Quantised", "WeightFormat"]
