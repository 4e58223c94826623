"""Reads canonical parameters from a folder of safetensors, one tensor at a time."""

from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.errors import StartupError
from jaxserve.models import llama
from jaxserve.models.files import read_json
from jaxserve.models.spec import ModelSpec

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Checks every name, shape and type against the spec before any tensor is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._stored: dict[str, tuple[Path, str]] = {}  # Each tensor's file, and its name there.
        expected = {llama.tensor_name(p): shape for p, shape in spec.parameter_shapes().items()}
        embedding, head = llama.tensor_name("embedding"), llama.tensor_name("head")
        for path in _weight_files(folder):
            try:
                self._index(path, {head: expected[embedding]} | expected)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is missing or damaged: {error}") from error
        if spec.tied_embeddings and head in self._stored:  # Writers keep either name, or both.
            if embedding not in self._stored:
                self._stored[embedding] = self._stored[head]
            elif not np.array_equal(self.read("head"), self.read("embedding")):
                raise StartupError(
                    f"config.json sets tie_word_embeddings, but {head} differs from {embedding}"
                )
        if missing := [name for name in expected if name not in self._stored]:
            raise StartupError(f"{folder} lacks {len(missing)} tensors, among them {missing[0]}")

    def read(self, parameter: str) -> np.ndarray:
        path, name = self._stored[llama.tensor_name(parameter)]
        # Opened anew each time: the pages of a file that stayed mapped would be a second copy.
        with safe_open(path, "np") as file:
            return file.get_tensor(name)

    def _index(self, path: Path, expected: dict[str, tuple[int, ...]]) -> None:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  It is not a dict.
                if name.endswith("rotary_emb.inv_freq"):  # Old checkpoints store RoPE's constants.
                    continue
                tensor = file.get_slice(name)
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if name not in expected:
                    raise StartupError(f"{path} holds {name}, which config.json has no place for")
                if name in self._stored:
                    raise StartupError(f"{name} is in both {self._stored[name][0]} and {path}")
                if dtype not in _FLOAT_TYPES:
                    raise StartupError(f"{name} has type {dtype}, which is not implemented")
                if shape != expected[name]:
                    raise StartupError(
                        f"{name} has shape {shape}, where config.json implies {expected[name]}"
                    )
                self._stored[name] = path, name


def _weight_files(folder: Path) -> list[Path]:
    """Where a folder holds several sets of weights, this is the one that transformers loads."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        names = read_json(index).get("weight_map")
        if not (isinstance(names, dict) and all(isinstance(n, str) for n in names.values())):
            raise StartupError(f"{index} needs a weight_map from tensor names to file names")
        return sorted({folder / name for name in names.values()})
    if files := sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} has no safetensors files; load_format 'dummy' needs none")
