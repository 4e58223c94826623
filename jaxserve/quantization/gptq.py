"""GPTQ: four or eight bits, transposed. With activation order, any inputs may form a group."""

from dataclasses import dataclass

from jaxserve.ops.formats import Grouped, Quantised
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
    choice(options, "is_marlin_format", None, False)
    rules, left_alone = [], []
    for pattern, changes in (options.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            left_alone.append(f"(?:{pattern[2:]}).*")
        else:
            rules.append((f"(?:{pattern.removeprefix('+:')}).*", _read({**options, **changes})))
    rules.append((EVERY_MODULE, _read(options)))
    return Scheme(("gptq", "gptq_marlin"), tuple(rules), tuple(left_alone))


def _read(options: Options) -> "Gptq":
    keys = "checkpoint_format", "format"
    versions = [choice(options, key, None, "gptq", "gptq_v2") for key in keys]
    bits, size = choice(options, "bits", 4, 8), group_size(options.get("group_size"))
    is_ordered = bool(options.get("desc_act"))
    return Gptq(bits, size, is_ordered, zero_offset=0 if "gptq_v2" in versions else 1)


@dataclass(frozen=True)
class Gptq(Encoding):
    bits: int
    size: int
    is_ordered: bool
    zero_offset: int
    """How much less than the zero point is stored."""
    codes = ".qweight", "I32"

    @property
    def format(self) -> Grouped:
        return Grouped(f"uint{self.bits}", self.size, self.is_ordered)

    def shape(self, of_codes: Shape) -> Shape:
        return of_codes[-1], of_codes[0] * 32 // self.bits

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        outputs, groups = shape[0], num_groups(shape[1], self.size)
        parts = {".qzeros": (groups, outputs * self.bits // 32), ".scales": (groups, outputs)}
        return {**parts, ".g_idx": shape[1:]} if self.is_ordered else dict(parts)

    def read(self, parts: Parts) -> Quantised:
        codes = unpack(parts[".qweight"].T, self.bits)
        zeros = (unpack(parts[".qzeros"], self.bits).T + self.zero_offset) & (2**self.bits - 1)
        return integers(self.format, codes, parts[".scales"].T, zeros, parts.get(".g_idx"))
