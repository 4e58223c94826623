"""Four-bit floats, two to a byte: MXFP4 as gpt-oss stores its experts, and NVFP4."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxserve.ops.formats import Grouped, Quantised
from jaxserve.quantization.scheme import (
    Encoding,
    Options,
    Parts,
    Scheme,
    Shape,
    any_part,
    as_scales,
    num_groups,
    row_scales,
    unpack,
)

MX_GROUP, NV_GROUP = 32, 16


def read_scheme(options: Options) -> Scheme:
    rules = ((r".*\.experts\.\w+", StackedBlocks()),)
    return Scheme(
        ("mxfp4", "gpt_oss_mxfp4"), rules, any_part(options.get("modules_to_not_convert"))
    )


@dataclass(frozen=True)
class StackedBlocks(Encoding):
    """`[experts, outputs, groups, 16]`, and an exponent for each group."""

    stands_for, is_transposed = "", True
    format = Grouped("fp4", MX_GROUP)
    codes = "_blocks", "U8"

    def shape(self, of_codes: Shape) -> Shape:
        return *of_codes[:2], 2 * math.prod(of_codes[2:])

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        return {"_scales": (*shape[:2], shape[2] // MX_GROUP)}

    def read(self, parts: Parts) -> Quantised:
        blocks = parts["_blocks"]
        return _fp4(self.format, blocks.reshape(*blocks.shape[:2], -1), parts["_scales"])


@dataclass(frozen=True)
class Fp4(Encoding):
    """One matrix. NVFP4 has a scale for all of it too: a `factor`, or a `divisor`."""

    size: int
    name: str = ".weight_packed"
    factor: str | None = None
    divisor: str | None = None

    @property
    def format(self) -> Grouped:
        return Grouped("fp4", self.size)

    @property
    def codes(self) -> tuple[str, str]:
        return self.name, "U8"

    def shape(self, of_codes: Shape) -> Shape:
        return of_codes[0], 2 * of_codes[-1]

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        scalars: dict[str, Shape] = {name: () for name in (self.factor, self.divisor) if name}
        return scalars | {".weight_scale": (shape[0], num_groups(shape[1], self.size))}

    def read(self, parts: Parts) -> Quantised:
        factor, divisor = (
            float(parts[name]) if name else 1 for name in (self.factor, self.divisor)
        )
        return _fp4(self.format, parts[self.name], parts[".weight_scale"], factor / divisor)


def _fp4(format: Grouped, pairs: np.ndarray, scales: np.ndarray, factor: float = 1) -> Quantised:
    """Either kind of scale is exact in bfloat16, and so is its product with a code."""
    codes, entries = unpack(pairs, bits=4), as_scales(scales).astype(jnp.bfloat16)
    return Quantised(format, codes, row_scales(codes, factor), entries)
