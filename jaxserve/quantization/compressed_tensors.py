"""compressed-tensors, as llmcompressor writes it. Each group of modules has its own encoding."""

import re
from dataclasses import dataclass

import numpy as np

from jaxserve.ops.formats import Grouped, Quantised
from jaxserve.quantization.fp8 import PER_CHANNEL, PER_TENSOR, ScaledBytes
from jaxserve.quantization.mxfp4 import MX_GROUP, NV_GROUP, Fp4
from jaxserve.quantization.scheme import (
    EVERY_MODULE,
    Encoding,
    Options,
    Parts,
    Scheme,
    Shape,
    choice,
    group_size,
    integers,
    num_groups,
    unpack,
)


def read_scheme(options: Options) -> Scheme:
    choice(options, "transform_config", None, {})
    choice(options.get("sparsity_config") or {}, "format", None, "dense")
    targets = {
        target: _read(group["weights"], group.get("format") or options.get("format"))
        for group in options["config_groups"].values()
        if group.get("weights")
        for target in group["targets"]
    }
    # A name goes before a pattern, and that before a class.
    ranked = sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"), name))
    return Scheme(
        ("compressed-tensors",),
        tuple((_pattern(target), targets[target]) for target in ranked),
        tuple(map(_pattern, options.get("ignore") or ())),
        bool(options.get("kv_cache_scheme")),
    )


def _pattern(target: str) -> str:
    if target.startswith("re:"):
        return f"(?:{target[3:]}).*"
    return {"Linear": EVERY_MODULE, "Embedding": r".*embed\w*"}.get(target) or re.escape(target)


def _read(weights: Options, format: str | None) -> Encoding:
    bits, kind = choice(weights, "num_bits", 4, 8), choice(weights, "type", "int", "float")
    if (bits, kind) == (4, "float"):
        size = choice(weights, "group_size", NV_GROUP, MX_GROUP)
        return Fp4(size, divisor=".weight_global_scale" if size == NV_GROUP else None)
    if kind == "int" and (bits == 4 or format == "pack-quantized"):
        choice({"format": format}, "format", "pack-quantized")
        choice(weights, "strategy", "group", "channel")
        is_ordered = weights.get("actorder") in ("group", "dynamic", True)
        size, has_zeros = group_size(weights.get("group_size")), not weights.get("symmetric", True)
        return PackedIntegers(bits, size, has_zeros, is_ordered)
    choice(weights, "symmetric", None, True)
    choice(weights, "actorder", None, False, "weight", "static")
    match choice(weights, "strategy", "tensor", "channel", "group", "block"):
        case "block":
            outputs, inputs = map(group_size, weights["block_structure"])
            block = outputs, inputs
        case "group":
            block = 1, group_size(weights["group_size"])
        case strategy:
            block = PER_TENSOR if strategy == "tensor" else PER_CHANNEL
    return ScaledBytes(block, is_integer=kind == "int")


@dataclass(frozen=True)
class PackedIntegers(Encoding):
    """Words run along the inputs, and those of the zero points along the outputs."""

    bits: int
    size: int
    has_zeros: bool
    is_ordered: bool
    codes = ".weight_packed", "I32"

    @property
    def format(self) -> Grouped:
        return Grouped(f"uint{self.bits}", self.size, self.is_ordered)

    def shape(self, of_codes: Shape) -> Shape:
        return of_codes[0], of_codes[-1] * 32 // self.bits

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        outputs, groups = shape[0], num_groups(shape[1], self.size)
        parts: dict[str, Shape] = {".weight_scale": (outputs, groups)}
        if self.has_zeros:
            parts[".weight_zero_point"] = num_groups(outputs, 32 // self.bits), groups
        if self.is_ordered:
            parts[".weight_g_idx"] = shape[1:]
        return parts

    def read(self, parts: Parts) -> Quantised:
        codes, zeros = unpack(parts[".weight_packed"], self.bits), np.array(2 ** (self.bits - 1))
        if self.has_zeros:
            zeros = unpack(parts[".weight_zero_point"].T, self.bits).T[: len(codes)]
        index = parts.get(".weight_g_idx")
        return integers(self.format, codes, parts[".weight_scale"], zeros, index)
