"""A byte for each weight, with a scale for each block. Other methods store theirs so too."""

from dataclasses import dataclass

import numpy as np

from jaxserve.ops.formats import INT8, Grouped, Quantised, WeightFormat
from jaxserve.ops.formats.grouped import WHOLE_ROW
from jaxserve.quantization.scheme import (
    EVERY_MODULE,
    Encoding,
    Options,
    Parts,
    Scheme,
    Shape,
    any_part,
    as_scales,
    choice,
    group_size,
    integers,
    num_groups,
    row_scales,
)

PER_TENSOR, PER_CHANNEL = (WHOLE_ROW, WHOLE_ROW), (1, WHOLE_ROW)


def read_scheme(options: Options) -> Scheme:
    choice(options, "fmt", None, "e4m3", "float8_e4m3fn")
    outputs, inputs = map(group_size, options.get("weight_block_size") or (None, None))
    left_alone = options.get("modules_to_not_convert") or options.get("ignored_layers")
    # Despite its name it is a factor. AutoFP8 and transformers name a lone one differently.
    names = ".weight_scale_inv", ".weight_scale"
    rules = tuple((EVERY_MODULE, ScaledBytes((outputs, inputs), name)) for name in names)
    return Scheme(("fp8",), rules, any_part(left_alone), bool(options.get("kv_cache_scheme")))


@dataclass(frozen=True)
class ScaledBytes(Encoding):
    block: tuple[int, int]
    """How many outputs and inputs share a scale."""
    scales: str = ".weight_scale"
    is_integer: bool = False

    @property
    def format(self) -> WeightFormat:
        if not self.is_integer:
            return Grouped("fp8", self.block[1])
        return INT8 if self.block[1] == WHOLE_ROW else Grouped("uint8", self.block[1])

    @property
    def codes(self) -> tuple[str, str]:
        return ".weight", "I8" if self.is_integer else "F8_E4M3"

    def shape(self, of_codes: Shape) -> Shape:
        return of_codes

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        return {self.scales: tuple(map(num_groups, shape, self.block))}

    def read(self, parts: Parts) -> Quantised:
        codes, format = parts[".weight"], self.format
        scales = as_scales(parts[self.scales])[np.arange(len(codes)) // self.block[0]]
        if not isinstance(format, Grouped):
            return Quantised(format, codes, scales)
        if self.is_integer:
            return integers(format, codes.view(np.uint8) ^ 128, scales, zeros=128)
        rows = row_scales(codes)
        if format.size == WHOLE_ROW:  # Applied after the sum, it leaves the weights unrounded.
            rows, scales = scales, rows
        return Quantised(format, codes.view(np.uint8), rows, scales.view(np.int32))
