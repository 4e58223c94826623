"""Canonical parameters, from the tensors of a Hugging Face checkpoint."""

from pathlib import Path
from typing import Protocol

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.layers.embedding import HEAD_TENSOR
from jaxserve.layers.parameter import Stored
from jaxserve.models.spec import ModelSpec
from jaxserve.weights.layout import ALL, Layout, whole
from jaxserve.weights.tensor_files import TensorFiles


class Reader(Protocol):
    """Gives a parameter by name, or a part of its first axis."""

    def __call__(self, name: str, part: slice = ALL, /) -> np.ndarray: ...


class Checkpoint:
    """Checks every name, shape and type against the spec before any tensor is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.files = files = TensorFiles(folder)
        self._layout = Layout.of(spec, files.shapes)
        expected = dict(self._layout.shapes)
        embedding = spec.tensor_name(spec.parameters["embedding"].tensor, files)
        head = spec.tensor_name(HEAD_TENSOR, files)
        has_spare_head = spec.tied_embeddings and head in files  # Writers keep either, or both.
        if has_spare_head:
            expected[head] = expected[embedding]
            if embedding not in files:
                self._layout.stored["embedding"] = Stored(head)
                del expected[embedding]
        files.check(expected, spec.unused_tensors())
        if has_spare_head and not np.array_equal(files.read(head), self.read("embedding")):
            raise StartupError(
                f"config.json sets tie_word_embeddings, but {head} differs from {embedding}"
            )

    def read(self, parameter: str, experts: slice = ALL) -> np.ndarray:
        return whole(self._layout.take(parameter, self.files.read, experts), np)
