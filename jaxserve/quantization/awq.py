"""AWQ: four bits, transposed, with a word holding eight outputs in a shuffled order."""

from dataclasses import dataclass

import numpy as np

from jaxserve.ops.formats import Grouped, Quantised
from jaxserve.quantization.scheme import (
    EVERY_MODULE,
    Encoding,
    Options,
    Parts,
    Scheme,
    Shape,
    any_part,
    choice,
    group_size,
    integers,
    num_groups,
    unpack,
)

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of those outputs lies.


def read_scheme(options: Options) -> Scheme:
    options = {"bits": options.get("w_bit"), "group_size": options.get("q_group_size"), **options}
    choice(options, "bits", 4)
    choice(options, "zero_point", None, True)
    for key in ("version", "format"):
        choice(options, key, None, "gemm", "GEMM")
    rules = ((EVERY_MODULE, Awq(group_size(options["group_size"]))),)
    return Scheme(("awq", "awq_marlin"), rules, any_part(options.get("modules_to_not_convert")))


@dataclass(frozen=True)
class Awq(Encoding):
    size: int
    codes = ".qweight", "I32"

    @property
    def format(self) -> Grouped:
        return Grouped("uint4", self.size)

    def shape(self, of_codes: Shape) -> Shape:
        return 8 * of_codes[-1], of_codes[0]

    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        outputs, groups = shape[0], num_groups(shape[1], self.size)
        return {".qzeros": (groups, outputs // 8), ".scales": (groups, outputs)}

    def read(self, parts: Parts) -> Quantised:
        codes, zeros = _by_output(parts[".qweight"]), _by_output(parts[".qzeros"])
        return integers(self.format, codes, parts[".scales"].T, zeros)


def _by_output(words: np.ndarray) -> np.ndarray:
    nibbles = unpack(words, bits=4).reshape(len(words), -1, 8)
    return nibbles[..., _NIBBLES].reshape(len(words), -1).T
