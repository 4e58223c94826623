"""A quantised checkpoint's tensors, under the names and shapes that they would have in floats."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxserve.errors import StartupError
from jaxserve.ops.formats import Quantised
from jaxserve.quantization import Encoding, Scheme
from jaxserve.quantization.scheme import Parts, Shape
from jaxserve.weights.layout import ALL
from jaxserve.weights.tensor_files import Entry, TensorFiles

_TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
# These are for rounding activations, or say what is known.
_NEEDLESS = (
    *(".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale"),
    *(".q_scale", ".weight_shape"),
)
_KEY_SCALES, _VALUE_SCALES = (".k_scale", ".kv_scale"), (".v_scale", ".kv_scale")


class _Matrix(NamedTuple):
    module: str
    encoding: Encoding
    parts: dict[str, Entry]


def open_tensors(folder: Path, scheme: Scheme | None) -> TensorFiles:
    return QuantisedFiles(folder, scheme) if scheme else TensorFiles(folder)


class QuantisedFiles(TensorFiles):
    """`read` dequantises, and `read_quantised` doesn't."""

    def __init__(self, folder: Path, scheme: Scheme) -> None:
        super().__init__(folder)
        self._matrices: dict[str, _Matrix] = {}
        self._offsets = cache(_offsets)
        self._kv_scales: dict[str, np.ndarray] = {}
        endings = {encoding.codes for _, encoding in scheme.rules}
        for name, entry in list(self._entries.items()):
            if name.endswith(_KEY_SCALES + _VALUE_SCALES):
                self._kv_scales[name] = super().read(name)
            if name.endswith(_NEEDLESS) or name in self._kv_scales:
                del self._entries[name]
            for ending, dtype in endings:
                if name.endswith(ending) and entry.dtype == dtype and len(entry.shape) > 1:
                    module = name.removesuffix(ending)
                    suitable = (
                        e for e in scheme.encodings_of(module) if e.codes == (ending, dtype)
                    )
                    self._claim(module, list(suitable))

    def encoding(self, name: str) -> Encoding | None:
        return self._matrices[name].encoding if name in self._matrices else None

    def index(self, name: str) -> list[np.ndarray]:
        """The group of each input, if the checkpoint lists them."""
        return [part for ending, part in self._map(name).items() if ending.endswith("g_idx")]

    def kv_scales(self, attention: str) -> np.ndarray:
        """That module's for its keys and its values, as the next powers of two. By default, 1."""
        own = [name for name in self._kv_scales if name.startswith(attention + ".")]
        scales = np.ones(2, np.float32)
        for nth, endings in enumerate((_KEY_SCALES, _VALUE_SCALES)):
            for name in (name for name in own if name.endswith(endings)):
                largest = float(self._kv_scales[name].max())  # Each head may have one.
                if not 0 < largest < math.inf:
                    raise StartupError(f"{name} must be positive, not {largest}")
                scales[nth] = 2.0 ** math.ceil(math.log2(largest))
        return scales

    def read_quantised(self, name: str, experts: slice = ALL) -> Quantised:
        parts = self._map(name)
        if experts != ALL:
            parts = {ending: part[experts] for ending, part in parts.items()}
        return self._matrices[name].encoding.read(parts)

    def read(self, name: str, part: slice = ALL) -> np.ndarray:
        if name not in self._matrices:
            return super().read(name, part)
        return _dequantise(self._matrices[name].encoding, self._map(name))[part]

    def hold(self, names: Iterable[str]) -> dict[str, Callable[[], np.ndarray]]:
        names = list(names)
        held = super().hold(name for name in names if name not in self._matrices)
        for name in self._matrices.keys() & names:
            copies = {ending: np.array(part) for ending, part in self._map(name).items()}
            held[name] = partial(_dequantise, self._matrices[name].encoding, copies)
        return held

    def check(self, expected: Mapping[str, Shape], ignored: tuple[str, ...] = ()) -> None:
        """Some tools also write tensors that say nothing: zeros, or consecutive groups."""
        for module, encoding, _ in self._matrices.values():
            for name in (module + ".bias", module + ".weight_zero_point"):
                is_unexpected = name in self and not (name in expected or name.startswith(ignored))
                if is_unexpected and not super().read(name).any():
                    del self._entries[name]
            if (name := module + ".g_idx") in self:
                index, size = super().read(name), getattr(encoding.format, "size", 1)
                if not np.array_equal(index, np.arange(len(index)) // size):
                    raise StartupError(f"{name} reorders inputs, but config.json has no desc_act")
                del self._entries[name]
        super().check(expected, ignored)

    def _claim(self, module: str, encodings: list[Encoding]) -> None:
        """Replaces a module's tensors by one, under the first encoding that finds all its parts."""
        for encoding in encodings:
            ending, _ = encoding.codes
            codes = self._entries[module + ending]
            needed = encoding.other_parts(shape := encoding.shape(codes.shape))
            missing = [module + part for part in needed if module + part not in self]
            if missing and encoding is encodings[-1]:
                raise StartupError(f"{self.folder} lacks {missing[0]}")
            if not missing:
                parts = {part: self._take(module + part, needed[part]) for part in needed}
                parts[ending] = self._take(module + ending, codes.shape)
                if encoding.is_transposed:
                    shape = *shape[:-2], shape[-1], shape[-2]
                self._entries[module + encoding.stands_for] = Entry(codes.path, shape, "F32")
                self._matrices[module + encoding.stands_for] = _Matrix(module, encoding, parts)
                return

    def _take(self, name: str, shape: Shape) -> Entry:
        """Tools differ in which axes of length 1 they keep."""
        entry = self._entries.pop(name)
        if [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
            raise StartupError(f"{name} has shape {entry.shape}, where config.json implies {shape}")
        if entry.dtype not in _TYPES:
            raise StartupError(f"{name} has type {entry.dtype}, which is not implemented")
        return entry._replace(shape=shape)

    def _map(self, name: str) -> Parts:
        """safetensors can't give NumPy a float of one byte."""
        module, _, parts = self._matrices[name]
        arrays = {}
        for ending, (path, shape, dtype) in parts.items():
            offset = self._offsets(path)[module + ending]
            flat = np.memmap(path, _TYPES[dtype], "r", offset, (math.prod(shape),))
            arrays[ending] = np.asarray(flat).reshape(shape)
        return arrays


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in a safetensors file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: 8 + length + own["data_offsets"][0] for name, own in header.items()}


def _dequantise(encoding: Encoding, parts: Parts) -> np.ndarray:
    matrix = np.asarray(encoding.read(parts).dequantised())
    return matrix.swapaxes(-1, -2) if encoding.is_transposed else matrix
