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
        self._files: dict[str, Path] = {}
        expected = {llama.tensor_name(p): shape for p, shape in spec.parameter_shapes().items()}
        for path in _weight_files(folder):
            try:
                self._index(path, expected)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is missing or damaged: {error}") from error
        if missing := [name for name in expected if name not in self._files]:
            raise StartupError(f"{folder} lacks {len(missing)} tensors, among them {missing[0]}")
        has_spare_head = spec.tied_embeddings and llama.tensor_name("head") in self._files
        if has_spare_head and not np.array_equal(self.read("head"), self.read("embedding")):
            raise StartupError(
                "config.json sets tie_word_embeddings, but lm_head.weight differs from the embedding"
            )

    def read(self, parameter: str) -> np.ndarray:
        name = llama.tensor_name(parameter)
        # Opened anew each time: the pages of a file that stayed mapped would be a second copy.
        with safe_open(self._files[name], "np") as file:
            return file.get_tensor(name)

    def _index(self, path: Path, expected: dict[str, tuple[int, ...]]) -> None:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  It is not a dict.
                tensor = file.get_slice(name)
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if name not in expected and not _is_redundant(name):
                    raise StartupError(f"{path} holds {name}, which config.json has no place for")
                if dtype not in _FLOAT_TYPES:
                    raise StartupError(f"{name} has type {dtype}, which is not implemented")
                if shape != expected.get(name, shape):
                    raise StartupError(
                        f"{name} has shape {shape}, where config.json implies {expected[name]}"
                    )
                self._files[name] = path


def _is_redundant(name: str) -> bool:
    return name.endswith("rotary_emb.inv_freq") or name == llama.tensor_name("head")


def _weight_files(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        return sorted({folder / name for name in read_json(index).get("weight_map", {}).values()})
    if files := sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} has no safetensors files; load_format 'dummy' needs none")
