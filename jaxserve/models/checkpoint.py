"""Canonical parameters, from the tensors of a Hugging Face checkpoint."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_files import TensorFiles

Reader = Callable[[str], np.ndarray]
"""Gives a canonical parameter by name."""


def tensor_names(spec: ModelSpec) -> dict[str, list[str]]:
    """Each parameter's tensor, or for a stack of experts, each expert's."""
    return {
        parameter: [
            spec.family.tensor_name(parameter).format(expert=expert)
            for expert in range(shape[0] if len(shape) == 3 else 1)
        ]
        for parameter, shape in spec.parameter_shapes().items()
    }


class Checkpoint:
    """Checks every name, shape and type against the spec before any tensor is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.files = files = TensorFiles(folder)
        self._shapes, self._names = spec.parameter_shapes(), tensor_names(spec)
        embedding, head = map(spec.family.tensor_name, ("embedding", "head"))
        has_spare_head = spec.tied_embeddings and head in files  # Writers keep either, or both.
        if has_spare_head and embedding not in files:
            self._names["embedding"] = [head]
        expected = {
            name: shape[-2:]
            for parameter, shape in self._shapes.items()
            for name in self._names[parameter]
        }
        if has_spare_head:
            expected[head] = self._shapes["embedding"]
        files.check(expected, spec.family.ignored_tensors)
        if has_spare_head and not np.array_equal(files.read(head), self.read("embedding")):
            raise StartupError(
                f"config.json sets tie_word_embeddings, but {head} differs from {embedding}"
            )

    def read(self, parameter: str) -> np.ndarray:
        tensors = [self.files.read(name) for name in self._names[parameter]]
        return np.stack(tensors) if len(self._shapes[parameter]) == 3 else tensors[0]
