"""What a quantisation method must say of a checkpoint, and helpers to say it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.ops.formats import Grouped, Quantised, WeightFormat
from jaxserve.ops.formats.grouped import WHOLE_ROW, integer_entries
from jaxserve.utils.checks import brief

Options = Mapping[str, Any]
Shape = tuple[int, ...]
Parts = Mapping[str, np.ndarray]
"""A module's tensors, by the ends of their names."""

EVERY_MODULE = ".*"


class Encoding(ABC):
    """How one matrix is stored. Subclasses are frozen dataclasses."""

    stands_for = ".weight"
    """The end of the name that it would have in floats."""
    is_transposed = False
    """Whether it would then be `[inputs, outputs]`."""

    @property
    @abstractmethod
    def format(self) -> WeightFormat: ...

    @property
    @abstractmethod
    def codes(self) -> tuple[str, str]:
        """The end of the name of the tensor that has them, and its type in safetensors."""

    @abstractmethod
    def shape(self, of_codes: Shape) -> Shape:
        """The matrix's, as `[outputs, inputs]`."""

    @abstractmethod
    def other_parts(self, shape: Shape) -> dict[str, Shape]:
        """The tensors that it needs beside the codes."""

    @abstractmethod
    def read(self, parts: Parts) -> Quantised: ...


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's `quantization_config`. Patterns match the whole name of a module."""

    names: tuple[str, ...]
    """What the `quantization` setting may call it."""
    rules: tuple[tuple[str, Encoding], ...]
    """The first that matches, and whose tensors are there, applies."""
    left_alone: tuple[str, ...] = ()
    has_kv_scales: bool = False

    def __post_init__(self) -> None:
        for pattern in (*dict(self.rules), *self.left_alone):
            re.compile(pattern)

    def encodings_of(self, module: str) -> list[Encoding]:
        """If it is quantised at all. Its tensors tell that more surely than any list does."""
        return [own for pattern, own in self.rules if re.fullmatch(pattern, module)]

    def expected(self, module: str) -> Encoding | None:
        """Before its tensors are at hand."""
        if any(re.fullmatch(pattern, module) for pattern in self.left_alone):
            return None
        return next(iter(self.encodings_of(module)), None)


def choice(options: Options, key: str, *implemented: Any) -> Any:
    """An entry that must be one of those. None among them lets it be absent."""
    if (value := options.get(key)) not in implemented:
        listed = ", ".join(str(own) for own in implemented if own) or "none"
        raise StartupError(
            f"config.json: quantization_config has {key}={brief(value)}, "
            f"which is not implemented; these are: {listed}"
        )
    return value


def group_size(stated: Any) -> int:
    if stated in (None, -1):
        return WHOLE_ROW
    if not (isinstance(stated, int) and stated > 0):
        raise ValueError(f"a group can't have the size {brief(stated)}")
    return stated


def any_part(names: Iterable[str] | None) -> tuple[str, ...]:
    """Patterns for the modules that have one of these in their path. `*` is anything."""
    escaped = (re.escape(name).replace(r"\*", ".*") for name in names or ())
    return tuple(rf"(.*\.)?{name}(\..*)?" for name in escaped)


def num_groups(length: int, size: int) -> int:
    return -(-length // size)


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Gives each code along the last axis a byte. The first is in the lowest bits."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def as_scales(stored: np.ndarray) -> np.ndarray:
    """float32. Bytes are exponents."""
    if stored.dtype == np.uint8:
        return (stored.astype(np.int32) << 23).view(np.float32)
    return stored.astype(np.float32)


def row_scales(codes: np.ndarray, scale: Any = 1) -> np.ndarray:
    return np.full((*codes.shape[:-1], 1), scale, np.float32)


def integers(
    format: Grouped, codes: np.ndarray, scales: np.ndarray, zeros: Any, index: Any = None
) -> Quantised:
    """Unsigned codes, with a scale and a zero point for each group."""
    if index is not None:
        if index.min() < 0 or index.max() >= scales.shape[1]:
            raise StartupError("a g_idx of the checkpoint names a group that does not exist")
        index = index.astype(np.int32)[None]
    entries = integer_entries(np.ascontiguousarray(scales), np.asarray(zeros))
    return Quantised(format, codes, row_scales(codes), entries, index)
