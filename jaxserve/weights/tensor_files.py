"""A checkpoint's tensors, in safetensors or in Orbax, read one at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.errors import StartupError
from jaxserve.models.files import weight_files
from jaxserve.weights.orbax_files import OrbaxFiles

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64", "bfloat16", "float16", "float32", "float64")


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, Entry] = {}
        self._orbax = OrbaxFiles(folder) if OrbaxFiles.exist_in(folder) else None
        for name, entry in self._orbax.entries.items() if self._orbax else ():
            self._entries[name] = Entry(folder, entry.shape, entry.dtype)
        paths = [] if self._orbax else weight_files(folder)
        if not (paths or self._orbax):
            raise StartupError(f"{folder} has no safetensors files; load_format 'dummy' needs none")
        for path in paths:
            try:
                self._index(path)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is missing or damaged: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    def read(self, name: str, part: slice = slice(None)) -> np.ndarray:
        """`part` is of its first axis."""
        is_whole = part == slice(None)
        if self._orbax:
            return self._orbax.read(name) if is_whole else self._orbax.read(name)[part]
        # Opened anew each time: the pages of a file that stayed mapped would be a second copy.
        with safe_open(self._entries[name].path, "np") as file:
            return file.get_tensor(name) if is_whole else file.get_slice(name)[part]

    def hold(self, names: Iterable[str]) -> dict[str, Callable[[], np.ndarray]]:
        """A way to read each of these tensors even after its file is deleted."""
        if self._orbax:
            return {name: self.read(name).view for name in names}
        opened = cache(lambda path: safe_open(path, "np"))
        return {name: partial(opened(self._entries[name].path).get_tensor, name) for name in names}

    def check(self, expected: Mapping[str, tuple[int, ...]], ignored: tuple[str, ...] = ()) -> None:
        """These float tensors must be all there is, but for names that start as `ignored` do."""
        for name, (path, shape, dtype) in self._entries.items():
            if name not in expected:
                # Old checkpoints store RoPE's constants.
                if name.startswith(ignored) or name.endswith("rotary_emb.inv_freq"):
                    continue
                raise StartupError(f"{path} holds {name}, which config.json has no place for")
            if dtype not in _FLOAT_TYPES:
                raise StartupError(f"{name} has type {dtype}, which is not implemented")
            if shape != expected[name]:
                raise StartupError(
                    f"{name} has shape {shape}, where config.json implies {expected[name]}"
                )
        if missing := [name for name in expected if name not in self]:
            raise StartupError(
                f"{self.folder} lacks {len(missing)} tensors, among them {missing[0]}"
            )

    def _index(self, path: Path) -> None:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  It is not a dict.
                if name in self._entries:
                    raise StartupError(f"{name} is in both {self._entries[name].path} and {path}")
                tensor = file.get_slice(name)
                self._entries[name] = Entry(path, tuple(tensor.get_shape()), tensor.get_dtype())
